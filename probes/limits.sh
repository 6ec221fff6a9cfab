#!/bin/sh
# The soft limits of this login or job. -1 is none.
exec awk -F '  +' '
BEGIN {
    key["Max open files"] = "open_files"; key["Max processes"] = "processes"; key["Max stack size"] = "stack"
    key["Max locked memory"] = "locked_memory"; key["Max address space"] = "address_space"; key["Max cpu time"] = "cpu_seconds"
}
$1 in key { printf "%s\"%s\": %s", n++ ? ", " : "{", key[$1], $2 == "unlimited" ? -1 : $2 }
END { print "}" }' /proc/self/limits
