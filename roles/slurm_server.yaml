description: Slurm's controller, with sbatch and qsub. Its node is the head.
roles: [users]
recipes: [munge, slurm.client, slurm.database, slurm.server, slurm.accounts]
