"""The same work as batchyard's, for Ansible and for stock pyinfra."""
