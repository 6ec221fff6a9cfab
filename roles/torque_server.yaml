description: Torque's server and scheduler. Its node is the head.
roles: [torque_client]
recipes: [torque.server, torque.scheduler]
