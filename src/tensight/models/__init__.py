"""Published networks, written in the public operations. A network's own special kernel is a primitive."""
