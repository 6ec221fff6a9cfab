description: Submits Torque jobs, as a login node does. Users need no password between Torque's nodes.
roles: [users]
recipes: [munge, ssh.between_nodes, torque.client]
