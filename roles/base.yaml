description: Names, time, sshd, administrators' keys, volumes and backups. Every node has this role.
recipes: [sources, volumes, ssh, names.host, names.server, time, backup, watch]
