"""The kernels of matmul and einsum. A file's prefix names the devices that it serves; the others are shared."""
