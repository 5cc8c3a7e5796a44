"""Elementwise functions of arrays of any layout.

`rules` says what each of NumPy's functions does to one element. `builder` chains rules, with NumPy's dtypes, into an
`expression`, which runs as one kernel of `algorithms.map`. `api` holds the public functions: `ufuncs` makes those that
are one rule, `compound` has the others, and `output` serves `out=` and the like.
"""
