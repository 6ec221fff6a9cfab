description: Submits Torque jobs. Users need no password between Torque's nodes.
roles: [users]
recipes: [munge, ssh.between_nodes, torque.client]
