"""Primitives, the plan cache that serves eager calls, and the graph that traced calls build."""

from tensight.graph.autograd import differentiable
from tensight.graph.dispatch import operation
from tensight.graph.plans import fetched
from tensight.graph.primitives import Primitive, primitive

__all__ = ["Primitive", "differentiable", "fetched", "operation", "primitive"]
