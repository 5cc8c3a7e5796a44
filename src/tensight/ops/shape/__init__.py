"""Making, viewing, joining and padding arrays."""
