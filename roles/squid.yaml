description: A cache for CVMFS.
recipes: [squid]
