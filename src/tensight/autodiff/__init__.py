"""Reverse-mode differentiation of the traced graph, and its bridge to PyTorch's autograd.

Each differentiable primitive has a rule in `rules`, which is written in other operations. So a backward pass is more
nodes of the same graph: the passes fuse it, and it can be differentiated in turn.
"""
