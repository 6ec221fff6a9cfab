"""The shipped templates. This file lets the wheel carry them as `batchyard.templates`."""
