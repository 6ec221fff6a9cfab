description: The head of an ALICE cluster.
roles: [torque_server, ganglia_collector, aliroot, lustre_client]
