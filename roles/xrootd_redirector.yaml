description: Sends xrootd clients to the server that has their file.
recipes: [xrootd.redirector]
