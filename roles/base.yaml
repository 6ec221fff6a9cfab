description: Names, time, sshd, administrators' keys and volumes. Every node has this role.
recipes: [volumes, ssh, names.host, names.server, time]
