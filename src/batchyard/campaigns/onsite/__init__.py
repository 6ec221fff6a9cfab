"""What runs on the cluster, as the user. It needs only Python 3.9 and its standard library."""
