"""The embedded lab: a private network, libvirtd and containers, under one supervisor."""
