"""What happens to a cluster, and in which order: a pure decision, then named steps."""
