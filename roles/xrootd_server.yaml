description: Keeps files for xrootd. It needs a volume.
recipes: [xrootd.server]
