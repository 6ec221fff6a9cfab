"""The shipped roles. This file lets the wheel carry them as `batchyard.roles`."""
