description: xrdcp and xrdfs.
recipes: [xrootd.client]
