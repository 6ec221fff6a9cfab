"""VMs through libvirt-python, at any URI."""
