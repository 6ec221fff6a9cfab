#!/bin/sh
# Clears a tree of every key and name that it got while it was baked.
set -eu

rm -rf /etc/ssh/ssh_host_* /etc/ssh/authorized_keys/* /root/.ssh /etc/munge/munge.key /etc/ssl/private/* \
    /etc/ssl/certs/ssl-cert-snakeoil.pem /etc/hostname /etc/batchyard/network /etc/mailname \
    /var/lib/dbus/machine-id /var/lib/systemd/random-seed /var/log/journal/* /var/log/apt/* \
    /var/lib/apt/lists/* /var/cache/apt/*.bin /var/cache/apt/archives/*.deb /tmp/* /var/tmp/*
echo "127.0.0.1 localhost" >/etc/hosts
find /var/log -type f -exec truncate -s 0 {} +
# Empty, not missing: a missing one makes systemd enable every installed daemon.
rm -f /etc/machine-id
: >/etc/machine-id
