"""OpenNebula, through pyone."""
