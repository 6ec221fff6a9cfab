description: Dask's scheduler, and a place for users to work from.
roles: [dask_client]
recipes: [dask.scheduler]
