description: The users, local or from a directory, with one shared /home and the mounts in `nfs.mounts`.
recipes: [groups, users, sssd, home, nfs, verify]
