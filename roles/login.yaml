description: Where users log in and submit jobs. With it, SSH to the head is closed to them.
roles: [users]
by_batch_system:
  slurm: [slurm_client]
  torque: [torque_client]
  htcondor: [htcondor_submit]
recipes: [login]
