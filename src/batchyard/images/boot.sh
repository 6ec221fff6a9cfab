#!/bin/sh
# Gives a baked machine its identity and its address. It needs neither udev nor cloud-init.
set -eu

if [ ! -s /etc/ssh/ssh_host_ed25519_key ]; then
    tar -xmf /dev/vdb -C /
    sync -f /etc
    hostname -F /etc/hostname
fi

read -r mac address router </etc/batchyard/network
interface=eth0
[ ! -d /sys/class/net/host0 ] || interface=host0
# Announce the address, so that whoever waits for this machine need not ask again.
echo 1 2>/dev/null >/proc/sys/net/ipv4/conf/$interface/arp_notify || :
ip -batch - <<END
link set $interface address $mac addrgenmode none
address replace $address dev $interface
link set $interface up
${router:+route replace default via $router}
END
read -r name </etc/hostname
echo "$name has booted, with the address $address"
