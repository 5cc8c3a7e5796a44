"""Elementwise work of any layout.

`schedule` and `mapping` run a traced function over broadcast arrays; copies, fills and gathers use them too.
`rules` says what each of NumPy's functions means, `sketch` builds formulas from those, and `functions` holds
the public names.
"""
