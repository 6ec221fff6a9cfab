description: One Dask worker with ROOT for each core.
roles: [root]
recipes: [dask.worker]
