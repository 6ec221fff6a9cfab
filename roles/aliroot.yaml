description: AliRoot, for logins and for jobs.
roles: [root]
recipes: [aliroot]
