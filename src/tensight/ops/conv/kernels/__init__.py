"""The kernels of convolution. A file's prefix names the devices that it serves; the others are shared."""
