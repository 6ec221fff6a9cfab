description: CERN's ROOT, for logins and for jobs.
recipes: [root]
