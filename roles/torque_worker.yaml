description: Runs Torque jobs.
roles: [torque_client]
recipes: [torque.joiner, jobs, torque.worker]
