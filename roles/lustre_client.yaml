description: Mounts the Lustre file systems in `lustre.mounts`. With none, it does nothing.
recipes: [lustre.client]
