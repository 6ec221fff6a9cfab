"""Backups of the head's volumes, with restic."""
