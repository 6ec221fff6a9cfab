"""A simulated farm of lent hosts, and other ways to end its violations."""
