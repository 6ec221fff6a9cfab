"""Runs probes on a machine, and keeps what they find."""
