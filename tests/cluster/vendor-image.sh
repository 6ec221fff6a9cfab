#!/bin/sh
# Builds a disk as a vendor would ship it: partitioned, with GRUB, cloud-init, and nothing of batchyard's. Needs root.
# Usage: vendor-image.sh OUTPUT.qcow2 [mmdebstrap's options and mirrors]
set -eu
output=$1
shift
work=$(mktemp -d "$output.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
tree=$work/tree

mmdebstrap --quiet --mode=root --variant=minbase \
    --include=systemd-sysv,udev,dbus,linux-image-cloud-amd64,initramfs-tools,grub-pc-bin,openssh-server \
    --include=cloud-init,ifupdown,iproute2,systemd-timesyncd bookworm "$tree" "$@"
rm -f "$tree"/etc/ssh/ssh_host_* "$tree/etc/resolv.conf" "$tree/etc/hostname"
: >"$tree/etc/machine-id"
echo 'datasource_list: [NoCloud]' >"$tree/etc/cloud/cloud.cfg.d/99-nocloud.cfg"
echo '/dev/vda1 / ext4 defaults 0 1' >"$tree/etc/fstab"
mkdir -p "$tree/boot/grub"
printf 'linux /vmlinuz root=/dev/vda1 ro console=ttyS0 quiet norandmaps\ninitrd /initrd.img\nboot\n' >"$tree/boot/grub/grub.cfg"
chroot "$tree" grub-mkimage -O i386-pc -o /core.img -p '(hd0,msdos1)/boot/grub' biosdisk part_msdos ext2 linux normal boot

truncate -s 3G "$work/raw"
# The partition table: one bootable Linux partition, from sector 2048 to the end.
printf '\200\0\0\0\203\0\0\0\0\10\0\0\0\370\137\0' | dd of="$work/raw" bs=1 seek=446 conv=notrunc status=none
printf '\125\252' | dd of="$work/raw" bs=1 seek=510 conv=notrunc status=none
dd if="$tree/usr/lib/grub/i386-pc/boot.img" of="$work/raw" bs=440 count=1 conv=notrunc status=none
dd if="$tree/core.img" of="$work/raw" bs=512 seek=1 conv=notrunc status=none
mke2fs -q -t ext4 -O ^metadata_csum_seed -E offset=1048576 -d "$tree" "$work/raw" 3071M
qemu-img convert -f raw -O qcow2 "$work/raw" "$output"
chmod 644 "$output"
