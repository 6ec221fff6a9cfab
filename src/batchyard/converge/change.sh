#!/bin/sh
# The steps of a change. change.py appends the calls, and sends the files that they name in the same archive.
set -eu
export LC_ALL=C.UTF-8
# Otherwise enabling a unit that also has an init script runs Perl and reloads systemd twice.
export SYSTEMCTL_SKIP_SYSV=1
state=/var/lib/batchyard
payload=${1-}
step="begin"
draft=
cd /
leave() {
    [ $? = 0 ] || echo "failed to $step" >&3
    [ -z "$draft$payload" ] || rm -rf "$draft" "$payload"
}
trap leave EXIT
trap 'exit 1' HUP PIPE TERM
umask 077 # whoever can read a lock can take it
exec </dev/null 3>&1 >&2 9>/run/batchyard.lock
umask 022
flock 9

doing() { step=$1; }

finished() { echo "finished $1" >&3; }

# Keeps what stood at these paths before they became ours, to put it back when they no longer are.
keep_originals() {
    [ -d $state/originals ] || install -dm700 $state $state/originals
    cp -an --parents -t $state/originals -- "$@"
}

manifest() {
    mv "$payload/$1" $state/manifest
}

# A stamp goes before its resources change and comes back after the restart, so a killed run is finished by the next.
forget() {
    for prefix; do
        shift
        for stamp in "$state/stamps/$prefix".*; do [ ! -e "$stamp" ] || set -- "$@" "$stamp"; done
    done
    [ $# = 0 ] || rm -f -- "$@"
}

remember() {
    [ -d $state/stamps ] || install -dm700 $state $state/stamps
    for stamp; do : >"$state/stamps/$stamp"; done
}

# A file would keep the SELinux label of the folder that it was unpacked in.
has_labels() { [ -e /sys/fs/selinux/enforce ]; }

put_file() { # path payload mode owner group validate
    # ln replaces by rename too, and saves a process where the folder exists on the same file system.
    if [ "$4:$5:$6" = root:root: ] && ! has_labels && ln -fT "$payload/$2" "$1" 2>/dev/null; then return; fi
    draft=${1%/*}/.batchyard-draft
    install -D -T -m "$3" -o "$4" -g "$5" "$payload/$2" "$draft"
    if [ -n "$6" ]; then
        step="$step: the new file fails its test, so the old one stays"
        said=$(sh -c "$6" validate "$draft" 2>&1 3>&- 9>&-) || { printf '%s\n' "$said" && exit 1; }
    fi
    mv -fT "$draft" "$1"
    ! has_labels || restorecon -F "$1" "${1%/*}/"
    draft=
}

put_directory() { # path mode owner group recursive
    [ ! -L "$1" ] || { echo "$1 is a link" && exit 1; }
    [ -z "$5" ] || [ ! -d "$1" ] || chown -hR --from="$(stat -c %u "$1")" "$3:$4" "$1"
    install -d -m "00$2" -o "$3" -g "$4" "$1"
    ! has_labels || restorecon "$1"
}

put_link() { # path target
    [ -d "${1%/*}/" ] || mkdir -p "${1%/*}"
    ln -sfT -- "$2" "$1"
    ! has_labels || restorecon "$1"
}

# The original is copied, since a run that is killed here does this again.
give_back() {
    if [ -e "$state/originals$1" ] || [ -L "$state/originals$1" ]; then
        cp -aT --remove-destination "$state/originals$1" "$1"
    elif [ ! -d "$1" ] || [ -L "$1" ]; then
        rm -f "$1"
    fi
}

# Each row takes the place of the one with its name, or is added. useradd and its kin would take minutes for a site's
# users, would ask its directory, and would chown the files in a home.
put_rows() { # table payload
    [ -e "$1" ] || return 0
    draft=$1.batchyard
    cp -a "$1" "$draft"
    awk -F: 'NR == FNR { row[$1] = $0; order[NR] = $1; next }
        $1 in row { print row[$1]; delete row[$1]; next } { print }
        END { for (n = 1; n in order; n++) if (order[n] in row) print row[order[n]] }' "$payload/$2" "$1" >"$draft"
    mv "$draft" "$1"
    draft=
}

remove_group() {
    ! grep -q "^$1:" /etc/group || groupdel -f "$1"
}

# Ends the user's logins, but neither jobs nor files.
remove_user() {
    if row=$(getent -s files passwd "$1"); then
        userdel -f "$1"
        row=${row#*:*:}
        pkill -KILL -u "${row%%:*}" '^sshd' || :
    fi
}

has_only_a_script() {
    [ -e "/etc/init.d/$1" ] && [ ! -e "/lib/systemd/system/$1.service" ] && [ ! -e "/etc/systemd/system/$1.service" ]
}

# Whether a daemon that has only an init script starts at boot: S if so, K if not.
relink() { # from to unit...
    from=$1 to=$2
    shift 2
    for name; do
        has_only_a_script "$name" || continue
        for link in /etc/rc[2-5].d/"$from"[0-9][0-9]"$name"; do
            [ ! -L "$link" ] || mv "$link" "${link%/*}/${to}01$name"
        done
    done
}

enable_services() {
    for unit; do
        shift
        if has_only_a_script "$unit"; then systemctl daemon-reload; else set -- "$@" "$unit"; fi
    done
    [ $# = 0 ] || systemctl enable --quiet --no-reload -- "$@"
}

stop_services() {
    relink S K "$@"
    for unit; do
        systemctl stop -- "$unit" || [ $? = 5 ] # 5: there is no such unit
        systemctl disable --quiet --no-reload -- "$unit" 2>/dev/null || :
    done
}

keep_running_files() { # unit path...
    before=$state/before/$1
    shift
    install -dm700 "$before"
    cp -a --parents -t "$before" -- "$@"
}

# Few daemons can test their files without starting, so one that ran before this change gets its former files back.
give_up_on() {
    journalctl --no-pager --quiet -o cat -n 12 -u "$1" || :
    [ -d "$state/before/$1" ] || return 0
    (cd "$state/before/$1" && find . ! -type d -exec cp -aT --remove-destination {} /{} \;)
    rm -rf "$state/before/$1"
    systemctl daemon-reload
    systemctl reset-failed -- "$1" || :
    if systemctl restart -- "$1" && sleep 2 && systemctl is-active --quiet -- "$1"; then
        echo "$1 has its former files back, and runs with those."
    else
        echo "$1 has its former files back, and does not run with those either. Undo the change in the inventory."
    fi
}

report_failed() {
    failed=
    for unit; do
        systemctl is-active --quiet -- "$unit" || { failed="$failed $unit" && give_up_on "$unit"; }
    done
    [ -z "$failed" ] || { step="start$failed" && exit 1; }
}

units() { # verb unit...
    verb=$1
    shift
    relink K S "$@"
    systemctl "$verb" -- "$@" || { report_failed "$@" && exit 1; }
}

# Starting a unit succeeds even when its daemon then dies, so wait for the port and watch the units.
await_port() { # port-in-hex unit...
    port=$1
    shift
    tries=0
    until grep -qs ":$port 0*:0000 0A" /proc/net/tcp /proc/net/tcp6; do
        tries=$((tries + 1))
        [ $((tries % 8)) != 0 ] || report_failed "$@"
        [ $tries -lt 300 ] || { give_up_on "$1" && exit 1; }
        sleep 0.2
    done
}

# Nothing else tells that a daemon has taken its settings, and it may need a moment to refuse them.
watch_start() {
    for _ in 1 2 3 4; do
        sleep 0.5
        confirm_running "$@"
    done
}

confirm_running() {
    case $(systemctl is-active -- "$@") in
    *inactive* | *failed* | *activating*) report_failed "$@" ;;
    esac
}

run_command() { # run unless
    sh -ec "$1" 3>&- 9>&-
    if [ -n "$2" ] && ! sh -c "$2" >/dev/null 3>&- 9>&-; then
        echo "it ran, but its test still fails: $2"
        exit 1
    fi
}

finish() {
    [ ! -d $state/before ] || rm -rf $state/before
    # A container's file system is its host's, and flushing that would take long.
    [ -e /run/systemd/container ] || sync -f /etc
}
