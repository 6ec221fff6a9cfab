description: Keeps a brick of the GlusterFS volume. It needs a volume.
recipes: [gluster.server]
