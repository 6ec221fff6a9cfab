"""What all clouds share. Each adds only the calls of its own API."""
