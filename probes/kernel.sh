#!/bin/sh
# The kernel, and what it offers to containers. User namespaces are tried as an ordinary user.
read -r release </proc/sys/kernel/osrelease
cgroup=null
[ ! -d /sys/fs/cgroup/memory ] || cgroup=1
[ ! -e /sys/fs/cgroup/cgroup.controllers ] || cgroup=2
[ ! -w /etc/passwd ] || set -- setpriv --reuid 65534 --regid 65534 --clear-groups
if "$@" unshare --user --map-root-user true 2>/dev/null; then allowed=true; else allowed=false; fi
printf '{"release": "%s", "cgroup": %s, "user_namespaces": %s}\n' "$release" $cgroup $allowed
