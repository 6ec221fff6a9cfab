description: Mounts the GlusterFS volume.
recipes: [gluster.client]
