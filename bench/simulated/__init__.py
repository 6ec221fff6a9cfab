"""Nodes that exist only in memory, behind the real engine."""
