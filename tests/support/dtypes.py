"""The dtypes that arrays can have."""

from tensight.array.dtypes import NAMES, named

DTYPES = [named(name) for name in NAMES]
bf16 = named("bfloat16")
