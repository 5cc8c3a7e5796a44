"""Every public operation at random shapes, layouts, dtypes and interfaces: `python -m benchmarks.breadth`."""
