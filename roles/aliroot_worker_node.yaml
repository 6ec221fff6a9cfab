description: A worker of an ALICE cluster.
roles: [torque_worker, ganglia_agent, aliroot, lustre_client]
