description: ALICE's grid front end. It also needs the batch system's client role. Rendered only; never run.
roles: [users, cvmfs_client]
recipes: [vobox]
