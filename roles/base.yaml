description: Names, time, sshd, administrators' keys and volumes. Every node has this role.
recipes: [sources, volumes, ssh, names.host, names.server, time]
