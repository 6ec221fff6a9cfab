"""From access to a new site to a site that is known to work."""
