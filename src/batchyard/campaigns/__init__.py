"""`run` takes a dataset through a cluster, and `layout` tells why reading a file is slow."""
