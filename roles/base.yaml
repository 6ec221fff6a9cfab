description: Names, time, sshd, the firewall, administrators' keys, volumes and backups. Every node has this role.
recipes: [network, sources, volumes, ssh, firewall, names.host, names.server, time, prometheus.targets, backup, watch]
