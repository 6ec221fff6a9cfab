description: Submits Slurm jobs, as a login node does.
roles: [users]
recipes: [munge, slurm.client]
