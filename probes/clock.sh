#!/bin/sh
# batchyard adds `offset` and `within`, from `time`. `ntp_offset` is how far chrony finds the clock ahead of its source.
now=$(date +%s.%N)
ntp=
! command -v chronyc >/dev/null ||
    ntp=$(timeout 2 chronyc -nc tracking 2>/dev/null | awk -F, '$NF ~ /^(Normal|.* second)$/ { printf "%.6f", -$5 }')
echo "{\"time\": $now, \"ntp_offset\": ${ntp:-null}}"
