"""The kernels of the neighbour search. A file's prefix names the devices that it serves; the others are shared."""
