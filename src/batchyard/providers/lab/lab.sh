#!/bin/sh
# What the supervisor does as root. It sets LAB, SOCKETS, OWNER, HOST_NET and HOST_MNT.
# The lab's folder is also mounted at /run/lab, since mount options cannot carry every path.
set -eu

# Every hierarchy in which systemd expects a cgroup of its own.
cgroup_roots() {
    for root in /sys/fs/cgroup /sys/fs/cgroup/unified /sys/fs/cgroup/systemd; do
        [ ! -e $root/cgroup.procs ] || echo "$root/batchyard-${SOCKETS##*/}"
    done
}

# All stop at once, as in a power cut. A daemon that outlived its job would report that as failed, and so as done.
kill_cgroup() {
    for root in $(cgroup_roots); do
        [ ! -e "$root/$1/cgroup.freeze" ] || echo 1 2>/dev/null >"$root/$1/cgroup.freeze" || :
    done
    for root in $(cgroup_roots); do
        tries=0
        while [ -d "$root/$1" ] && ! find "$root/$1" -depth -type d -delete 2>/dev/null; do
            find "$root/$1" -name cgroup.procs -exec cat {} + 2>/dev/null | while read -r pid; do
                [ "$pid" = 0 ] || kill -s KILL "$pid" 2>/dev/null || :
            done
            tries=$((tries + 1))
            [ $tries -lt 600 ] || { echo "processes in $root/$1 do not end" && return 1; }
            sleep 0.02
        done
    done
}

do_enter() {
    mount --make-rprivate /
    mount -t proc proc /proc
    # A /run of its own hides the host's libvirt, D-Bus and systemd.
    exec 8<"$SOCKETS" 9<"$LAB"
    mount -t tmpfs -o mode=755 lab /run
    mkdir -p /run/lab /run/cgroup /run/lock "$SOCKETS"
    mount --no-canonicalize --bind /proc/self/fd/8 "$SOCKETS"
    mount --no-canonicalize --bind /proc/self/fd/9 /run/lab
    mount --rbind /sys/fs/cgroup /run/cgroup
    mount -t sysfs sysfs /sys
    mount --move /run/cgroup /sys/fs/cgroup
    ip link set lo up
    echo 1 >/proc/sys/net/ipv4/ip_forward # between its clusters, for those that have routes
    kill_cgroup ""
    rm -rf /run/lab/containers/_* /run/lab/scratch # what a killed bake left
    mkdir -p /run/lab/layers /run/lab/scratch
    chown "$OWNER" /run/lab/layers /run/lab/scratch
}

# A stopped lab is read from its folder, by the user.
do_share() {
    for folder in /run/lab/libvirt/etc /run/lab/hypervisors/*/libvirt/etc; do
        [ ! -d "$folder" ] || chown -hR "$OWNER" "$folder"
    done
}

# With no client left, any container that bakes an image is a killed run's.
do_tidy() {
    for builder in /run/lab/containers/_*; do
        [ ! -d "$builder" ] || do_remove "${builder#/run/lab/}"
    done
    for bridge in /sys/class/net/bake*; do do_unbridge "${bridge##*/}"; done
}

do_leave() {
    kill_cgroup "" || :
    if [ -d "$LAB" ]; then
        rm -rf /run/lab/containers/_* /run/lab/scratch
        ls /run/lab/containers/*/machines/*/layers >/dev/null 2>&1 || rm -rf /run/lab/layers
        for folder in /run/lab/libvirt /run/lab/hypervisors; do
            [ ! -d $folder ] || chown -hR "$OWNER" $folder
        done
    fi
    umount -l "$SOCKETS"
    nsenter --mount="$HOST_MNT" rm -rf "$SOCKETS"
}

join_cgroup() {
    kill_cgroup "$1"
    for root in $(cgroup_roots); do
        mkdir -p "$root/$1"
        echo $$ >"$root/$1/cgroup.procs"
    done
}

# One of several, in namespaces of its own, with a bridge that is cabled to the lab's.
do_hypervisor() { # number bridge
    join_cgroup "hypervisors/hv$1"
    [ ! -d "/sys/class/net/hv$1" ] || ip link delete "hv$1" || :
    exec unshare --net --mount --uts sh /run/lab.sh inside_hypervisor "$@"
}

do_inside_hypervisor() {
    name=hv$1
    echo "$name" >/proc/sys/kernel/hostname
    ip link add uplink type veth peer name "$name" netns 1
    nsenter --net=/proc/1/ns/net ip link set "$name" master "$2" up
    mount -t sysfs sysfs /sys
    # A fixed address, or the bridge would take that of each guest's port in turn.
    ip -batch - <<END
link set lo up
link add br0 address $(printf 02:fe:00:00:01:%02x "$1") type bridge
link set uplink master br0 up
address add 192.168.255.$1/24 dev br0
link set br0 up
END
    rm -rf "/run/hypervisors/$name"
    mkdir -p "/run/hypervisors/$name" /run/libvirt "$SOCKETS/$name"
    mount --bind "/run/hypervisors/$name" /run/libvirt
    # The lab may have a libvirtd of its own, whose mounts this namespace has copied.
    for folder in /etc/libvirt /var/lib/libvirt /var/log/libvirt /var/cache/libvirt /etc/passwd /etc/group /dev/kvm; do
        ! grep -q " $folder " /proc/self/mounts || umount "$folder"
    done
    do_libvirtd "/run/lab/hypervisors/$name/libvirt" "$SOCKETS/$name" "$1"
}

do_libvirtd() { # [folder socket-folder number]
    cd "${1-/run/lab/libvirt}"
    if ! mountpoint -q /etc/libvirt; then
        own=$(mktemp -d /run/libvirtd.XXXXXX)
        # libvirtd insists on these two accounts, though QEMU runs as the lab's owner.
        { cat /etc/passwd && echo libvirt-qemu:x:64055:64055::/:/bin/false; } >"$own/passwd"
        { cat /etc/group && echo libvirt-qemu:x:64055:; } >"$own/group"
        mount --bind "$own/passwd" /etc/passwd
        mount --bind "$own/group" /etc/group
        # libvirtd probes QEMU again at every call, for seconds, if its probe can open /dev/kvm and the owner cannot.
        if [ -c /dev/kvm ]; then
            cp -a /dev/kvm "$own/kvm"
            chown "$OWNER" "$own/kvm"
            mount --bind "$own/kvm" /dev/kvm
        fi
        for part in lib:/var/lib log:/var/log cache:/var/cache etc:/etc; do
            mkdir -p "${part%:*}" "${part#*:}/libvirt"
            mount --bind "${part%:*}" "${part#*:}/libvirt"
        done
    fi
    mkdir -p lib/dnsmasq # libvirtd writes here even for a network with no dnsmasq
    cat >etc/libvirtd.conf <<END
unix_sock_dir = "${2-$SOCKETS}"
host_uuid = "ba7c4ba7-0000-4000-8000-$(printf %012d "${3-0}")"
unix_sock_rw_perms = "0777"
auth_unix_ro = "none"
auth_unix_rw = "none"
END
    cat >etc/qemu.conf <<END
user = "+${OWNER%:*}"
group = "+${OWNER#*:}"
dynamic_ownership = 0
security_driver = "none"
stdio_handler = "file"
cgroup_controllers = []
namespaces = []
max_core = 0
END
    [ ! -d pki ] || echo "migrate_tls_x509_cert_dir = \"$PWD/pki\"" >>etc/qemu.conf
    # Only the drivers that the lab needs: the others would probe the host's devices.
    mkdir -p /run/drivers
    for driver in qemu network storage secret; do
        for folder in /usr/lib*/libvirt /usr/lib/*/libvirt; do
            [ ! -d "$folder/connection-driver" ] || ln -sf "$folder/connection-driver/libvirt_driver_$driver.so" /run/drivers/
        done
    done
    mkdir -p /run/libvirt
    LIBVIRT_DRIVER_DIR=/run/drivers exec libvirtd --pid-file /run/libvirt/libvirtd.pid
}

do_yield() { # run-folder domain
    read -r pid <"$1/qemu/$2.pid" || :
    cd "/proc/$pid/task"
    renice -n 5 -p [0-9]* || :
    [ ! -e ../autogroup ] || echo 5 >../autogroup || :
}

do_bridge() { # name address
    [ -d "/sys/class/net/$1" ] || ip link add "$1" address "02:fe:00:00:00:01" type bridge
    ip address replace "$2" dev "$1"
    ip link set "$1" up
}

do_wire() { # name mtu
    [ -d "/sys/class/net/$1" ] || ip link add "$1" type bridge
    ip link set "$1" mtu "$2" up
}

do_unbridge() {
    [ ! -d "/sys/class/net/$1" ] || ip link delete "$1"
}

do_unpack() { # archive key
    cd /run/lab/layers
    exec 9>"$2.lock"
    flock 9
    [ ! -d "$2" ] || return 0
    rm -rf "$2.new"
    mkdir "$2.new"
    tar -xpf "$1" -C "$2.new" --numeric-owner --xattrs --xattrs-include='*'
    mv "$2.new" "$2"
}

pack() { # tree archive path...
    tree=$1 archive=$2
    shift 2
    tar -cf - -C "$tree" --numeric-owner --xattrs --xattrs-include='*' -- "$@" >"$archive"
    chown "$OWNER" "$archive"
}

do_begin() { # machine archive
    mkdir "/run/lab/$1/upper"
    tar -xpf "$2" -C "/run/lab/$1/upper" --numeric-owner --xattrs --xattrs-include='*'
}

do_container() { # machine bridge kernel-arguments bind...
    machine=$1 bridge=$2 arguments=$3
    shift 3
    cd /run/lab
    join_cgroup "$machine"
    mkdir -p "$machine/upper" "$machine/work" "$machine/root"
    if [ -e "$machine/seed.tar" ]; then
        tar -xmf "$machine/seed.tar" -C "$machine/upper"
        mkdir -p "$machine/upper/var/lib"
        install -dm700 "$machine/upper/var/lib/batchyard"
        rm "$machine/seed.tar"
    fi
    for bind; do
        shift
        mkdir -p "${bind%%:*}"
        set -- "$@" "--bind=/run/lab/$bind"
    done
    [ ! -c /dev/fuse ] || set -- "$@" --bind=/dev/fuse
    read -r layers <"$machine/layers"
    options=lowerdir=$layers,upperdir=$machine/upper,workdir=$machine/work,index=off,metacopy=off,redirect_dir=nofollow
    # The name is new at each start, as the kernel may still hold the last one's network interface.
    # shellcheck disable=SC2016,SC2086
    exec unshare --mount sh -c 'mount -t overlay -o "$1" overlay "$2" && shift 2 && exec "$@"' - "$options" "$machine/root" \
        systemd-nspawn --quiet --boot --register=no --keep-unit --console=read-only --settings=no \
        --link-journal=no --resolv-conf=off --timezone=off --capability=CAP_IPC_LOCK --directory="/run/lab/$machine/root" \
        --machine="n$$" --network-bridge="$bridge" "$@" -- $arguments
}

do_kill() { kill_cgroup "$1"; }

# All that the container changed in its image.
do_keep() { # machine copy
    cp -alT "/run/lab/$1/upper" "/run/lab/$2"
    chmod 700 "/run/lab/$2"
}

do_remove() {
    kill_cgroup "$1"
    rm -f "/run/lab/$1/tags.json"
    rm -rf --one-file-system "/run/lab/${1:?}"
}

# The layer is also left unpacked, by hard links, as it is about to be booted.
do_export() { # machine archive key path...
    machine=$1 archive=$2 layer=/run/lab/layers/$3
    shift 3
    kill_cgroup "$machine"
    pack "/run/lab/$machine/upper" "$archive" "$@"
    exec 9>"$layer.lock"
    flock 9
    [ ! -d "$layer" ] || return 0
    rm -rf "$layer.new"
    mkdir "$layer.new"
    for path; do
        mkdir -p "$layer.new/$(dirname "$path")"
        cp -alT "/run/lab/$machine/upper/$path" "$layer.new/$path"
    done
    mv "$layer.new" "$layer"
}

# The one step that reaches the host's network, to fetch the base system.
do_bootstrap() { # key archive mmdebstrap-arguments...
    key=$1 archive=$2 tree=$LAB/scratch/$1
    shift 2
    exec 9>"$tree.lock"
    flock 9
    rm -rf "$tree"
    # apt finds no signing key under a path with a space, so the tree is made through a plain one.
    # shellcheck disable=SC2016
    nsenter --net="$HOST_NET" --mount="$HOST_MNT" unshare --mount-proc sh -c \
        'mount --bind "$LAB/scratch" "$SOCKETS" && cd "$SOCKETS" && exec "$@"' - \
        mmdebstrap --mode=root --format=directory "$@"
    pack "$tree" "$archive" .
    install -m 644 -o "${OWNER%:*}" -g "${OWNER#*:}" -t "${archive%/*}" "$tree/boot/kernel" "$tree/boot/initrd"
    [ -d "$LAB/layers/$key" ] || mv "$tree" "$LAB/layers/$key"
}

do_disk() { # layers size qcow2
    cd /run/lab
    work=$(mktemp -d scratch/disk.XXXXXX)
    trap 'umount "$work/root"; rm -rf --one-file-system "$work"' EXIT
    mkdir "$work/root" "$work/empty"
    mount -t overlay -o "ro,lowerdir=$1:$work/empty" overlay "$work/root"
    truncate -s "$2" "$work/raw"
    case $(mke2fs -V 2>&1) in *" 1.4"[0-6].*) zeroed=lazy_itable_init=0 ;; *) zeroed=assume_storage_prezeroed=1 ;; esac
    mke2fs -q -t ext4 -L root -E $zeroed -d "$work/root" "$work/raw"
    qemu-img convert -f raw -O qcow2 "$work/raw" "$3"
    chown "$OWNER" "$3"
}

verb=$1
shift
"do_$verb" "$@"
