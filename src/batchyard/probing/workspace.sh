#!/bin/sh
# Enters a new folder in which programs may run, and has it removed at the end. Hardened sites forbid that in /tmp.
for base in "${TMPDIR:-/tmp}" /var/tmp "${HOME:-/}" /dev/shm ""; do
    [ -n "$base" ] || { echo "it has no folder in which to write and run a program" >&2 && exit 1; }
    work=$(mktemp -d "$base/batchyard.XXXXXX" 2>/dev/null) || continue
    if echo 2>/dev/null >"$work/.try" && chmod 700 "$work/.try" && [ -x "$work/.try" ]; then break; fi
    rm -rf "$work"
done
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT PIPE TERM
cd "$work" || exit
