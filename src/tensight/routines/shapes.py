"""Views: moving, flipping and splitting axes, diagonals and windows."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, cast

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensight import symbolic
from tensight.algorithms.views import as_shape, broadcast
from tensight.array import Array
from tensight.array.docstrings import as_in_numpy
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import differentiable, operation
from tensight.ops.shape.views import ascontiguousarray, reshape, transpose
from tensight.routines.base import arrays

permute_dims = transpose
Axes = int | Sequence[int]


def along(array: Array, axis: int, index: Any) -> Array:
    """`array` with an integer or a slice on one axis, which is not negative."""
    return array[(*[slice(None)] * axis, index)]


@as_in_numpy
@operation
def moveaxis(x: ArrayT | HostData, source: Axes, destination: Axes) -> ArrayT:
    """A view with some axes moved, and the others in their order.

    >>> ts.moveaxis(np.zeros((4, 5, 3)), -1, 0).shape
    (3, 4, 5)
    """
    (array,), restore = arrays("moveaxis", x)
    old, new = (normalize_axis_tuple(axes, array.ndim, "moveaxis") for axes in (source, destination))
    if len(old) != len(new):
        raise ValueError(f"moveaxis: source {source} and destination {destination} differ in length")
    moved, others = dict(zip(new, old, strict=True)), (n for n in range(array.ndim) if n not in old)
    return restore(array.permuted([moved[n] if n in moved else next(others) for n in range(array.ndim)]))


@as_in_numpy
@operation
def swapaxes(x: ArrayT | HostData, axis1: int, axis2: int) -> ArrayT:
    """A view with two axes exchanged.

    >>> ts.swapaxes(np.zeros((4, 5, 3)), 0, 2).shape
    (3, 5, 4)
    """
    (array,), restore = arrays("swapaxes", x)
    a, b = (normalize_axis_index(axis, array.ndim, "swapaxes") for axis in (axis1, axis2))
    return restore(array.permuted([{a: b, b: a}.get(n, n) for n in range(array.ndim)]))


@as_in_numpy
@differentiable
def matrix_transpose(x: ArrayT | HostData, /) -> ArrayT:
    """A view with the last two axes exchanged.

    >>> ts.matrix_transpose(np.zeros((4, 5, 3))).shape
    (4, 3, 5)
    """
    (array,), restore = arrays("matrix_transpose", x)
    return restore(array.mT)


@as_in_numpy
@operation
def flip(x: ArrayT | HostData, axis: Axes | None = None) -> ArrayT:
    """A view with some axes reversed. A PyTorch tensor cannot be one, and is copied.

    >>> ts.flip([1, 2, 3])
    array([3, 2, 1])
    """
    (array,), restore = arrays("flip", x)
    axes = range(array.ndim) if axis is None else normalize_axis_tuple(axis, array.ndim, "flip")
    return restore(array[tuple(slice(None, None, -1 if n in axes else 1) for n in range(array.ndim))])


@as_in_numpy
@differentiable
def flipud(x: ArrayT | HostData) -> ArrayT:
    """`flip` of the first axis: an image upside down.

    >>> ts.flipud([[1], [2]]).tolist()
    [[2], [1]]
    """
    return flip(x, 0)


@as_in_numpy
@differentiable
def fliplr(x: ArrayT | HostData) -> ArrayT:
    """`flip` of the second axis: an image mirrored.

    >>> ts.fliplr([[1, 2]])
    array([[2, 1]])
    """
    return flip(x, 1)


@as_in_numpy
@operation
def rot90(x: ArrayT | HostData, k: int = 1, axes: Sequence[int] = (0, 1)) -> ArrayT:
    """A view that is turned by `k` right angles, from the first of two axes toward the second.

    >>> ts.rot90([[1, 2], [3, 4]]).tolist()
    [[2, 4], [1, 3]]
    """
    (array,), restore = arrays("rot90", x)
    first, second = normalize_axis_tuple(axes, array.ndim, "rot90")
    flipped = flip(array, [(), (second,), (first, second), (first,)][k % 4])
    return restore(swapaxes(flipped, first, second) if k % 2 else flipped)


@as_in_numpy
@operation
def ravel(x: ArrayT | HostData, order: str = "C") -> ArrayT:
    """The elements as a contiguous 1-D array, which is a view if it can be.

    >>> ts.ravel([[1, 2], [3, 4]])
    array([1, 2, 3, 4])
    """
    (array,), restore = arrays("ravel", x)
    return restore(ascontiguousarray(reshape(array, (array.size,), order)))


def _with_rank(name: str, given: tuple[ArrayT | HostData, ...], indices: tuple[Any, ...]) -> ArrayT:
    """Each array indexed by the entry for its rank, if there is one. A single array is returned alone."""

    def expanded(x: Any) -> Any:
        (array,), restore = arrays(name, x)
        return restore(array[indices[array.ndim]] if array.ndim < len(indices) else array)

    return cast(ArrayT, expanded(*given) if len(given) == 1 else tuple(map(expanded, given)))


@as_in_numpy
@differentiable
def atleast_1d(*given: ArrayT | HostData) -> ArrayT:
    """A view with at least one axis, or a tuple of those.

    >>> ts.atleast_1d(3)
    array([3])
    """
    return _with_rank("atleast_1d", given, (None,))


@as_in_numpy
@differentiable
def atleast_2d(*given: ArrayT | HostData) -> ArrayT:
    """A view with at least two axes, or a tuple of those.

    >>> ts.atleast_2d([1, 2])
    array([[1, 2]])
    """
    return _with_rank("atleast_2d", given, ((None, None), None))


@as_in_numpy
@differentiable
def atleast_3d(*given: ArrayT | HostData) -> ArrayT:
    """A view with at least three axes, or a tuple of those. A grey image gets one channel.

    >>> ts.atleast_3d(np.zeros((4, 5))).shape
    (4, 5, 1)
    """
    return _with_rank("atleast_3d", given, ((None, None, None), (None, ..., None), (..., None)))


@as_in_numpy
@operation
def diagonal(x: ArrayT | HostData, offset: int = 0, axis1: int = 0, axis2: int = 1) -> ArrayT:
    """A view of the diagonal of two axes, which becomes the last axis.

    >>> ts.diagonal([[1, 2], [3, 4]])
    array([1, 4])
    """
    (array,), restore = arrays("diagonal", x)
    if array.ndim < 2:
        raise ValueError(f"diagonal: needs at least two axes, not shape {array.shape}")
    corner = moveaxis(array, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    (*sizes, height, width), (*strides, down, across) = corner.shape, corner.strides
    return restore(corner.restrided((*sizes, symbolic.min(height, width)), (*strides, down + across)))


@differentiable
def sliding_window_view(x: ArrayT | HostData, window_shape: Axes, axis: Axes | None = None) -> ArrayT:
    """Every window of an array, as `numpy.lib.stride_tricks.sliding_window_view`.

    Args:
        x: An array.
        window_shape, axis: A window's sides, and the axes that they lie along; by default all.

    Returns:
        A read-only view, whose last axes are those of a window.

    >>> ts.sliding_window_view([1, 2, 3], 2).tolist()
    [[1, 2], [2, 3]]
    """
    (array,), restore = arrays("sliding_window_view", x)
    sides, shape = as_shape(window_shape), list(array.shape)
    given = range(array.ndim) if axis is None else as_shape(axis)
    axes = [normalize_axis_index(n, array.ndim, "sliding_window_view") for n in given]
    for n, side in zip(axes, sides, strict=False):
        shape[n] -= side - 1
    if len(sides) != len(axes) or any(shape[n] < 1 for n in axes) or min(sides, default=0) < 0:
        raise ValueError(
            f"sliding_window_view: a window of {sides} does not fit axes {axes} of shape {array.shape}"
        )
    view = array.restrided((*shape, *sides), (*array.strides, *(array.strides[n] for n in axes)))
    view.read_only = True
    return restore(view)


@as_in_numpy
@differentiable
def unstack(x: ArrayT | HostData, /, *, axis: int = 0) -> tuple[ArrayT, ...]:
    """A view for each index of an axis.

    >>> ts.unstack([[1, 2], [3, 4]], axis=1)
    (array([1, 3]), array([2, 4]))
    """
    (array,), restore = arrays("unstack", x)
    axis = normalize_axis_index(axis, array.ndim, "unstack")
    return tuple(restore(along(array, axis, n)) for n in range(array.shape[axis]))


def _pieces(name: str, x: ArrayT | HostData, cuts: Any, axis: int) -> list[ArrayT]:
    (array,), restore = arrays(name, x)
    size = array.shape[axis := normalize_axis_index(axis, array.ndim, name)]
    if isinstance(cuts, Sequence) or getattr(cuts, "ndim", False):
        edges = [0, *(cuts.tolist() if hasattr(cuts, "tolist") else cuts), size]
    elif (count := int(cuts)) < 1 or (name != "array_split" and size % count):
        raise ValueError(f"{name}: axis {axis} of shape {array.shape} cannot be cut into {count} equal parts")
    else:
        edges = [0, *accumulate(size // count + (n < size % count) for n in range(count))]
    return [restore(along(array, axis, slice(*ends))) for ends in pairwise(edges)]


@as_in_numpy
@differentiable
def split(x: ArrayT | HostData, indices_or_sections: ArrayLike, axis: int = 0) -> list[ArrayT]:
    """Views of equal parts of an axis, or of those between some indices.

    >>> ts.split([1, 2, 3, 4], 2)
    [array([1, 2]), array([3, 4])]
    """
    return _pieces("split", x, indices_or_sections, axis)


@as_in_numpy
@differentiable
def array_split(x: ArrayT | HostData, indices_or_sections: ArrayLike, axis: int = 0) -> list[ArrayT]:
    """`split`, whose parts may differ in size by 1.

    >>> ts.array_split([1, 2, 3], 2)
    [array([1, 2]), array([3])]
    """
    return _pieces("array_split", x, indices_or_sections, axis)


@as_in_numpy
@differentiable
def vsplit(x: ArrayT | HostData, indices_or_sections: ArrayLike) -> list[ArrayT]:
    """`split` of the first axis.

    >>> ts.vsplit([[1], [2]], 2)
    [array([[1]]), array([[2]])]
    """
    return _pieces("vsplit", x, indices_or_sections, 0)


@as_in_numpy
@differentiable
def hsplit(x: ArrayT | HostData, indices_or_sections: ArrayLike) -> list[ArrayT]:
    """`split` of the second axis, or of the only one.

    >>> ts.hsplit([[1, 2]], 2)
    [array([[1]]), array([[2]])]
    """
    return _pieces("hsplit", x, indices_or_sections, int(arrays("hsplit", x)[0][0].ndim > 1))


@as_in_numpy
@differentiable
def dsplit(x: ArrayT | HostData, indices_or_sections: ArrayLike) -> list[ArrayT]:
    """`split` of the third axis, such as an image's channels.

    >>> ts.dsplit([[[1, 2]]], 2)
    [array([[[1]]]), array([[[2]]])]
    """
    return _pieces("dsplit", x, indices_or_sections, 2)


@as_in_numpy
def broadcast_shapes(*shapes: Axes) -> tuple[int, ...]:
    """The shape that some shapes broadcast to.

    >>> ts.broadcast_shapes((4, 1), 3)
    (4, 3)
    """
    return symbolic.broadcast_shapes(*map(as_shape, shapes))


@as_in_numpy
@differentiable
def broadcast_arrays(*given: ArrayT | HostData) -> tuple[ArrayT, ...]:
    """Views of some arrays, all of their common shape.

    >>> ts.broadcast_arrays([1, 2], 3)
    (array([1, 2]), array([3, 3]))
    """
    if not given:
        return ()
    found, restore = arrays("broadcast_arrays", *given)
    shape = symbolic.broadcast_shapes(*(array.shape for array in found))
    return tuple(restore(broadcast("broadcast_arrays", array, shape)) for array in found)
