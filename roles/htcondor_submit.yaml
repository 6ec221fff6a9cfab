description: Another HTCondor queue, as on a login node. It needs a volume.
roles: [users]
recipes: [htcondor.submit]
