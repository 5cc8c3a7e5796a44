"""The CUDA device: NVRTC and Triton kernels on CuPy's memory and streams."""
