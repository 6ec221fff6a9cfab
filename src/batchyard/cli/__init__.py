"""The `batchyard` command: parsing and display only."""
