description: Submits Slurm jobs.
roles: [users]
recipes: [munge, slurm.client]
