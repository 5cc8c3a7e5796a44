"""`softmax`, `log_softmax`, `layer_norm` and `normalize`.

Each is two stages, and a stage reduces a slice along the axis and then updates its elements by the result. `stages`
has those formulas. `one_pass` runs them on a slice that a thread group holds, so that memory is read once, and
`multi_pass` runs them on a slice that is too long for that. `api` checks the arguments and chooses between the two.
"""

from tensight.ops.reduction.normalization.api import layer_norm, log_softmax, normalize, softmax
from tensight.ops.reduction.normalization.stages import unit_for

__all__ = ["layer_norm", "log_softmax", "normalize", "softmax", "unit_for"]
