#!/bin/sh
# Gives a baked machine its identity and its addresses. It needs neither udev nor cloud-init.
set -eu

if [ ! -s /etc/ssh/ssh_host_ed25519_key ]; then
    tar -xmf /dev/vdb -C /
    sync -f /etc
    hostname -F /etc/hostname
fi

# Announce the address, so that whoever waits for this machine need not ask again.
echo 1 2>/dev/null >/proc/sys/net/ipv4/conf/all/arp_notify || :
ip -force -batch /etc/batchyard/network || :

read -r name </etc/hostname
echo "$name has booted"
