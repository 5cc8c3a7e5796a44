"""The table from ONNX's operators to the functions that compute them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

OLDEST_OPSET, NEWEST_OPSET = 9, 29

Tensor: TypeAlias = Any
"""An `Array`; or in a function that also runs on the host, a NumPy array."""
Function = TypeVar("Function", bound=Callable[..., Any])


class ModelError(ValueError):
    """A model is damaged, is past a limit, or needs something that tensight lacks."""


class Node(NamedTuple):
    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """Like `inputs`, with "" for an optional one that is left out."""
    attributes: Mapping[str, Any]
    """With the defaults of those that the file leaves out."""
    opset: int

    def __str__(self) -> str:
        return f"{self.operator} node {self.name or next(iter(self.outputs), '').rpartition('#')[0]!r}"


class Operator(NamedTuple):
    """A function that takes a node's inputs by position and its attributes by name, and how to call it.

    An attribute that later opsets made an input is one parameter for both. A parameter `node` gets the `Node`, and
    one named `dtypes` those of the inputs.
    """

    function: Callable[..., Any]
    parameters: tuple[str, ...]
    static: frozenset[int]
    """The inputs that decide a shape or a kernel. They are given as Python numbers and lists."""
    host: Literal["moves", "elementwise", "ordinary", "raw"] | None
    """If it also takes NumPy arrays, as shape arithmetic needs: whether it only moves elements, maps each one, or does
    anything else. A "raw" one takes its inputs wherever they are, symbolic sizes included."""
    half: Literal["follows", "narrows", "widens"]
    """In a model that is converted to half precision, whether it converts float32 inputs down, or half ones up. One
    that follows gives half precision if it is given any, except where `conversion` keeps float32."""
    waits: bool
    """Whether it reads values on the host, for the size of its result, and so cannot be traced."""


TABLE: dict[str, Operator] = {}


def operator(
    *names: str,
    static: str = "",
    host: Literal["moves", "elementwise", "ordinary", "raw"] | None = None,
    half: Literal["follows", "narrows", "widens"] = "follows",
    waits: bool = False,
) -> Callable[[Function], Function]:
    """Enter a function in the table. `static` has names of its parameters; see `Operator`."""

    def enter(function: Function) -> Function:
        parameters = tuple(inspect.signature(function).parameters)
        entry = Operator(
            function, parameters, frozenset(map(parameters.index, static.split())), host, half, waits
        )
        TABLE.update(dict.fromkeys(names, entry))
        return function

    return enter


_MODES = {
    "DepthToSpace": "DCR CRD",
    "GridSample": "nearest linear cubic bilinear bicubic",
    "Pad": "constant edge reflect wrap",
    "Resize": "nearest linear cubic",
    "RoiAlign": "avg max",
    "SpaceToDepth": "DCR CRD",
    "Upsample": "nearest linear bilinear",
}
_PLACINGS = (
    "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_half_pixel_for_nn "
    "tf_crop_and_resize"
)


def choices(name: str) -> dict[str, str]:
    """The words that an operator's attributes may be. ONNX's checker takes any."""
    return {
        "approximate": "none tanh",
        "auto_pad": "NOTSET SAME_UPPER SAME_LOWER VALID",
        "coordinate_transformation_mode": "half_pixel output_half_pixel" if name == "RoiAlign" else _PLACINGS,
        "direction": "LEFT RIGHT",
        "keep_aspect_ratio_policy": "stretch not_larger not_smaller",
        "mode": _MODES.get(name, ""),
        "nearest_mode": "round_prefer_floor round_prefer_ceil floor ceil",
        "padding_mode": "zeros border reflection",
        "reduction": "none add mul max min mean",
    }


def operators() -> list[str]:
    """The operators that a model may use.

    Returns:
        Their names in ONNX's default domain, in alphabetical order.

    >>> "Conv" in ts.onnx.operators()
    True
    """
    return sorted([*TABLE, "Constant", "If"])  # `reading` takes those two apart
