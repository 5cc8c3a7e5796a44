"""The kernels of attention. A file's prefix names the devices that it serves; the others are shared."""
