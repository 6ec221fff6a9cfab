#!/bin/sh
# The versions of what a login finds on its PATH.
# shellcheck disable=SC1091
. /etc/profile >/dev/null 2>&1
PATH=$PATH:/usr/sbin
ask() {
    printf '\n= %s\n' "$1"
    shift
    ! command -v "$1" >/dev/null || "$@" 2>&1
}
{
    ask glibc getconf GNU_LIBC_VERSION
    ask gcc gcc -dumpfullversion -dumpversion
    ask python python3 --version
    ask root root-config --version
    ask xrootd xrdcp --version
    ask slurm sbatch --version
    ask torque qstat --about
    ask htcondor condor_version
} | awk '
$1 == "=" { name = order[++n] = $2; next }
name == "torque" && !/^Version:/ { next }
!(name in found) && match($0, /[0-9]+\.[0-9][0-9.\/]*/) { found[name] = "\"" substr($0, RSTART, RLENGTH) "\"" }
END {
    for (at = 1; at <= n; at++) printf "%s\"%s\": %s", (at > 1 ? ", " : "{"), order[at], (order[at] in found ? found[order[at]] : "null")
    print "}"
}'
