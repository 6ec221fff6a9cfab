"""The reconciler: look at a cluster, decide, act, and do so again."""
