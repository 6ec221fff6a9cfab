"""Bakes the install phase of recipes into images, and caches them by content."""
