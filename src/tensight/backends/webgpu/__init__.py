"""The WebGPU device: WGSL kernels through wgpu."""
