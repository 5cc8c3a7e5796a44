"""The operations. Each package holds a family's checks, its choice of kernels and those kernels."""
