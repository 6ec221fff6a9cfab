#!/bin/sh
# Runs the probes of the tar archive on its input side by side, and writes an archive of what each said and how it ended.
# run.py sets the limits, and puts workspace.sh before this.
: "${seconds:?}" "${most_bytes:?}"
tar -xmf - || exit
{
    read -r id </etc/machine-id || read -r id </proc/sys/kernel/random/boot_id
    echo "$id"
    for card in /sys/class/net/*; do
        # The clones of one disk share its id, but not the address that a card was made with.
        if [ -e "$card/device" ] && read -r kind <"$card/addr_assign_type" && [ "$kind" = 0 ]; then
            read -r address <"$card/address" && echo "$address"
            break
        fi
    done
} >identity 2>/dev/null
(
    # shellcheck disable=SC3045
    ulimit -c 0
    ulimit -f 32768 # 16 MiB or more, which ends a flood
    for probe in *.probe; do
        # timeout makes a process group, so that all which the probe starts can be ended.
        timeout -s KILL "$seconds" "./$probe" </dev/null >"$probe.out" 2>"$probe.err" &
        set -- "$@" "$!:$probe"
    done
    for started; do
        wait "${started%%:*}"
        echo $? >"${started#*:}.status"
        kill -s KILL -- "-${started%%:*}"
    done
) >/dev/null 2>&1
truncate -s "<$((most_bytes + 1))" ./*.out ./*.err
tar -cf - identity ./*.probe.* || [ $? = 1 ]
