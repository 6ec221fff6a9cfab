"""Batch systems: one small protocol, and an adapter for each."""
