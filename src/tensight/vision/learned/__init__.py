"""Extractors that get a score map and descriptors from a network.

`pipeline` runs any of them: `pixels`, the network, `suppress`, `select`, then `sample`.
"""
