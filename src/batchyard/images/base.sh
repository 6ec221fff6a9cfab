#!/bin/sh
# Runs inside a freshly bootstrapped Debian tree, and makes it a base that boots as a VM or a container.
set -eu

chmod 755 /usr/local/sbin/batchyard-boot
systemctl --quiet enable batchyard-boot.service
# Nodes change only when their operator says so, and these cost seconds at each boot.
systemctl --quiet disable apt-daily.timer apt-daily-upgrade.timer e2scrub_all.timer e2scrub_reap.service

mkdir -p /etc/ssh/authorized_keys
cat >/etc/ssh/sshd_config.d/first-boot.conf <<'END'
HostKey /etc/ssh/ssh_host_ed25519_key
AuthorizedKeysFile /etc/ssh/authorized_keys/%u
PasswordAuthentication no
END

# Debian's own sources, in place of the mirror and the names of the host that baked this.
# shellcheck disable=SC1091
. /etc/os-release
url=$(grep -rhoE -m1 'http://[^ /]+/debian' /usr/share/doc/apt/examples/*sources* | sed 1q)
printf 'deb %s main\n' "$url $VERSION_CODENAME" "$url $VERSION_CODENAME-updates" \
    "$url-security $VERSION_CODENAME-security" >/etc/apt/sources.list
rm -f /etc/apt/apt.conf.d/99mmdebstrap /etc/resolv.conf /etc/hostname
echo "LANG=C.UTF-8" >/etc/default/locale

set -- /boot/vmlinuz-*
mktirfs -m no -M no --include-modules=virtio_pci,virtio_blk,virtio_net,virtio-rng -o /boot/initrd "${1#/boot/vmlinuz-}"
ln "$1" /boot/kernel
