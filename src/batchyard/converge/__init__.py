"""Makes one node what its recipes want: one probe, a comparison, one change."""
