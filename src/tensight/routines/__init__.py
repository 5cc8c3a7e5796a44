"""NumPy's functions that are a few lines over other operations. Each is traced and fused, as under `compile`."""
