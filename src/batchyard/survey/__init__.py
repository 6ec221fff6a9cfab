"""What the nodes really are: probes, benchmarks and the report."""
