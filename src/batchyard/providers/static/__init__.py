"""Machines that exist already. They are borrowed, and never destroyed."""
