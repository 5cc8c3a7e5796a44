"""The kernels of linear algebra. A file's prefix names the devices that it serves; the others are shared."""
