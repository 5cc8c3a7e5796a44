"""Seeded random numbers that are made on the device."""

from tensight.random.generator import Generator, default_rng

__all__ = ["Generator", "default_rng"]
