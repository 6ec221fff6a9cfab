#!/bin/sh
# Reports the real state of a node's resources and changes nothing. probe.py appends the calls.
# Processes are dear under emulation, so each kind of resource costs at most one or two.
export LC_ALL=C
state=/var/lib/batchyard

section() { printf '\036%s\n' "$1"; }

show() {
    while IFS= read -r line; do printf '%s\n' "$line"; done <"$1"
}

basics() {
    section system
    # shellcheck disable=SC1091
    (. /etc/os-release && echo "$ID-${VERSION_ID%%.*}")
    section manifest
    [ ! -e $state/manifest ] || cat $state/manifest
    section stamps
    for stamp in "$state"/stamps/*; do echo "${stamp##*/}"; done
}

entries() {
    section entries
    find "$@" -maxdepth 0 -printf '%p\0%y\0%m\0%u\0%g\0%l\0' 2>/dev/null || :
}

contents() {
    section contents
    for path; do
        shift
        [ ! -f "$path" ] || set -- "$@" "$path"
    done
    [ $# = 0 ] || sha256sum -z "$@"
}

packages_debian() {
    section packages
    # shellcheck disable=SC2016
    dpkg-query -W -f '${db:Status-Status} ${Package}\n' "$@" 2>/dev/null || [ $? = 1 ]
}

services() {
    section services
    systemctl show -p ActiveState -p UnitFileState -p NeedDaemonReload -- "$@"
    # systemd remembers a unit as disabled until its next reload, which costs seconds.
    section enabled
    for link in /etc/systemd/system/*.wants/*; do echo "${link##*/}"; done
}

accounts() {
    section passwd
    show /etc/passwd
    section group
    show /etc/group
}

guard() {
    (set +eu && eval "$2") >/dev/null 2>&1 || section "unmet $1"
}
