"""LightGlue (Lindenberger et al. 2023).

`checkpoint` reads the weights and `layers` is the network. `matcher` runs it over a batch of pairs a layer at a time,
dropping the pairs that are done and the points that cannot match. `rows`, `tokens` and `int16` hold its kernels.
"""
