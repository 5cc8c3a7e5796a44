"""Published networks, written in the public operations."""
