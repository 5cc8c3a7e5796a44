"""Functions of functions: `compile`, `fuse`, and the passes that they run on a traced graph."""
