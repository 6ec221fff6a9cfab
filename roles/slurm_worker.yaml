description: Runs Slurm jobs.
roles: [users]
recipes: [munge, slurm.client, jobs, slurm.worker]
