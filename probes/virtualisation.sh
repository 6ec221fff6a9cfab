#!/bin/sh
# The hypervisor and the kind of container, as systemd names them, or "none".
vm=$(systemd-detect-virt --vm 2>/dev/null)
if [ -z "$vm" ]; then
    if grep -qw hypervisor /proc/cpuinfo; then vm=unknown; else vm=none; fi
fi
container=none
[ ! -e /.dockerenv ] || container=docker
[ ! -d /.singularity.d ] || container=apptainer
[ ! -r /run/systemd/container ] || read -r container </run/systemd/container
printf '{"vm": "%s", "container": "%s"}\n' "$vm" "$container"
