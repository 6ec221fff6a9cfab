description: Gives users Dask, its key and ROOT.
roles: [users, root]
recipes: [dask.client]
