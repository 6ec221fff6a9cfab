#!/bin/sh
# Block devices, and the room on / and /tmp.
for device in /sys/block/*; do [ ! -e "$device/device" ] || set -- "$@" "$device"; done
df -Pk / /tmp | awk '
function text(s) { gsub(/[\\"]/, "\\\\&", s); gsub(/[\001-\037]/, " ", s); return "\"" s "\"" }
function first(file,  row) { getline row <file; close(file); sub(/ +$/, "", row); return row }
BEGIN {
    for (at = 1; at < ARGC; at++) {
        name = ARGV[at]; sub(/.*\//, "", name)
        spins = first(ARGV[at] "/queue/rotational") == "1" ? "true" : "false"
        devices = devices (at > 1 ? ", " : "") text(name) sprintf(": {\"gib\": %.1f, ", first(ARGV[at] "/size") / 2097152)
        devices = devices "\"rotational\": " spins ", \"model\": " text(first(ARGV[at] "/device/model")) "}"
    }
    ARGC = 1
}
{ size[NR] = $(NF - 4) / 1048576; free[NR] = $(NF - 2) / 1048576 }
END {
    printf "{\"devices\": {%s}, \"root_gib\": %.1f, \"tmp_gib\": %.1f, ", devices, size[2], size[3]
    printf "\"now\": {\"root_free_gib\": %.1f, \"tmp_free_gib\": %.1f}}\n", free[2], free[3]
}' "$@"
