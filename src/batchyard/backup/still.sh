#!/bin/sh
# Keeps the head's volumes from changing until its input ends. Whoever writes meanwhile waits.
set -eu

if [ -e /run/systemd/container ]; then
    # The file system is the host's, so the writers are stopped instead: all but systemd and root's SSH sessions.
    writers() {
        for process in /proc/[0-9]*; do
            if ! grep -qsE 'init.scope|/ssh' "$process/cgroup" || [ "$(stat -c %u "$process" 2>&1)" != 0 ]; then
                grep -qs '^State:.T' "$process/status" || echo "${process#/proc/}"
            fi
        done
    }
    stopped=
    # shellcheck disable=SC2086
    trap 'kill -s CONT $stopped 2>/dev/null || :' EXIT
    trap 'exit 1' HUP PIPE TERM
    for _ in 1 2 3; do # again, for those that were being forked
        for process in $(writers); do
            ! kill -s STOP "$process" 2>/dev/null || stopped="$process $stopped"
        done
    done
else
    trap 'fsfreeze --unfreeze /srv/data || :; fsfreeze --unfreeze /srv/state' EXIT
    trap 'exit 1' HUP PIPE TERM
    # The scheduler first, so that a job that it calls finished has all its output.
    fsfreeze --freeze /srv/state
    fsfreeze --freeze /srv/data
fi
echo still
read -r _ || :
