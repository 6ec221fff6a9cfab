"""What users declare, as frozen data. Nothing here talks to a machine."""
