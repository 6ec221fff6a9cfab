"""Workers in the idle time of hypervisors that have a more important job."""
