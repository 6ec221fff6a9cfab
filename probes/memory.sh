#!/bin/sh
# Memory and swap, less what the kernel keeps.
exec awk '
{ gib[$1] = $2 / 1048576 }
END {
    printf "{\"gib\": %.2f, \"swap_gib\": %.2f, ", gib["MemTotal:"], gib["SwapTotal:"]
    printf "\"now\": {\"available_gib\": %.2f}}\n", gib["MemAvailable:"]
}' /proc/meminfo
