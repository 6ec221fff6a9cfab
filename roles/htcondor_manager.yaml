description: HTCondor's collector and negotiator, with a queue. Its node is the head.
roles: [users]
recipes: [htcondor.manager, htcondor.submit]
