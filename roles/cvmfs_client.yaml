description: Mounts CVMFS repositories.
recipes: [cvmfs]
