#!/bin/sh
# Reports the real state of a node's resources and changes nothing. probe.py appends the calls.
# Processes are dear under emulation, so each kind of resource costs at most one or two.
export LC_ALL=C
state=/var/lib/batchyard

section() { printf '\036%s\n' "$1"; }

basics() {
    section system
    # shellcheck disable=SC1091
    . /etc/os-release
    echo "$ID-${VERSION_ID%%.*}"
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

# `show` is slow, so it is kept for when some unit is not both linked into a target and active.
services() {
    section enabled
    linked=yes
    for unit; do
        for link in /etc/systemd/system/*.wants/"$unit" /etc/systemd/system/*.wants/"$unit".service ""; do
            [ ! -L "$link" ] || break
        done
        if [ -e "$link" ]; then echo "$unit"; else linked=; fi
    done
    section services
    if [ -n "$linked" ] && all_active "$@"; then
        for unit; do printf 'ActiveState=active\nUnitFileState=enabled\nNeedDaemonReload=no\n\n'; done
    else
        systemctl show -p ActiveState -p UnitFileState -p NeedDaemonReload -- "$@"
    fi
}

all_active() {
    wanted=$#
    for unit; do
        shift
        case $unit in *.mount | *.socket | *.timer) set -- "$@" "$unit" ;; *) set -- "$@" "$unit.service" ;; esac
    done
    systemctl list-units --plain --no-legend --all -- "$@" | {
        while read -r _ load active _; do [ "$load $active" != "loaded active" ] || wanted=$((wanted - 1)); done
        [ "$wanted" = 0 ]
    }
}

accounts() {
    section accounts
    cat /etc/passwd /etc/group
}

guard() {
    (set +eu && eval "$2") >/dev/null 2>&1 || section "unmet $1"
}
