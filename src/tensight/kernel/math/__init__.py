"""Arithmetic and maths functions on a kernel's values."""
