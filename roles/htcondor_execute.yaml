description: Runs HTCondor jobs.
roles: [users]
recipes: [htcondor.execute]
