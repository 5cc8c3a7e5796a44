"""Calls whose results must be NumPy's. Each module here has a function `cases(rng)` that yields `Case`s."""

from importlib import import_module
from pkgutil import iter_modules

import numpy as np


class Case:
    """`ts.NAME(*args, **options)`, where NumPy arrays among those, or in a list or a tuple, go to the device."""

    reference, compared, tolerance, is_sweep = None, staticmethod(lambda result: result), 1, False

    def __init__(self, name, /, *args, **options):
        self.name, self.args, self.options = name, args, options

    def given(self, **settings):
        """`reference` stands for NumPy's function, `compared` picks what is unique in a result, `tolerance` scales
        the usual one, and `is_sweep` leaves the case to the long tests."""
        vars(self).update(settings)
        return self


def all_cases():
    for module in iter_modules(__path__):
        yield from import_module(f"{__name__}.{module.name}").cases(np.random.default_rng(0))
