"""Extractors that get a score map and descriptors from a network.

`pipeline` runs any of them: the network, `suppress`, `select`, then `sample`.
"""
