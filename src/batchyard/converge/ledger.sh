#!/bin/sh
# Reads and extends the ledger. ledger.py appends the call. Secrets pass only through the shell's built-ins.

show() {
    if ! mountpoint -q "$1"; then
        echo unmounted
    elif [ -e "$1/restoring" ]; then
        echo restoring
    elif [ -e "$1/batchyard/ledger" ]; then
        cat "$1/batchyard/ledger"
    else
        owners
    fi
}

# If the ledger was lost and the homes were not, nobody must get another's uid.
owners() {
    [ ! -d /srv/data/home ] || find /srv/data/home -mindepth 1 -maxdepth 1 -type d -uid +999 -printf 'uid %f %U\n' |
        grep -x 'uid [a-z_][a-z0-9_.-]* [0-9]*' || :
}

# Only a node's last machine matters, and an elastic pool makes many.
compacted() {
    awk '$1 == "proven" { last[$2] = $0; next } { print } END { for (node in last) print last[node] }' "$1"
}

# The new ledger lands by rename, so a crash or a full disk leaves the old one whole.
append() {
    mountpoint "$1" >&2
    umask 077
    mkdir -p "$1/batchyard"
    cd "$1/batchyard" || exit
    exec 9>lock
    flock 9
    if [ -e ledger ]; then compacted ledger; else echo "format $2" && owners; fi >ledger.new
    shift 2
    printf '%s\n' "$@" >>ledger.new
    sync ledger.new
    mv ledger.new ledger
    sync .
    cat ledger
}
