description: What `site check` puts on its machine, to try the directory and the mounts.
recipes: [network, sources, names.probe, sssd.probe, home.probe, nfs.probe]
