#!/bin/sh
# Reports the real state of a node's resources and changes nothing. probe.py adds name_system and the calls.
# Processes are dear under emulation, so each kind of resource costs at most one or two.
export LC_ALL=C
state=/var/lib/batchyard
newline='
'

section() { printf '\036%s\n' "$1"; }

basics() {
    section system
    name_system
    section manifest
    manifest=
    [ ! -e $state/manifest ] || manifest=$(cat $state/manifest)
    printf %s "$manifest"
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

packages_el() {
    section packages
    rpm -q --qf 'installed %{NAME}\n' "$@" || :
}

# `show` is slow, so it is kept for when some unit is neither linked and active, nor untouched and inactive.
services() {
    section enabled
    expected=
    answer=
    for unit; do
        case $unit in *.mount | *.socket | *.timer) file=$unit ;; *) file=$unit.service ;; esac
        for link in /etc/systemd/system/*.wants/"$file" ""; do [ ! -L "$link" ] || break; done
        if [ -c "/etc/systemd/system/$file" ] || [ -c "/run/systemd/system/$file" ]; then
            active=masked
        elif [ -e "$link" ]; then
            echo "$unit"
            active=active enabled=enabled
        else
            active=inactive enabled=
            case $manifest in *"\"service $unit\""*) active=ours ;; esac
            [ ! -e "/lib/systemd/system/$file" ] && [ ! -e "/etc/systemd/system/$file" ] || enabled=disabled
        fi
        expected=$expected$active$newline
        answer="${answer}ActiveState=$active UnitFileState=${enabled-} NeedDaemonReload=no$newline$newline"
    done
    section services
    if [ "$(systemctl is-active -- "$@")$newline" = "$expected" ]; then
        echo "$answer"
    else
        systemctl show -p ActiveState -p UnitFileState -p NeedDaemonReload -- "$@"
    fi
}

accounts() {
    section accounts
    cat /etc/passwd /etc/group
}

guard() {
    (set +eu && eval "$2") >/dev/null 2>&1 || section "unmet $1"
}
