description: Runs HTCondor jobs.
roles: [users]
recipes: [jobs, htcondor.execute]
