"""Between rotation matrices and COLMAP's quaternions, which are (w, x, y, z)."""

import numpy as np
from numpy.typing import NDArray


def cross_matrix(x: float, y: float, z: float) -> NDArray[np.float64]:
    """Its product with a vector is the cross product of (x, y, z) and that vector."""
    return np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])


def rotation_matrix(w: float, x: float, y: float, z: float) -> NDArray[np.float64]:
    cross = cross_matrix(x, y, z)
    return np.asarray(np.eye(3) + 2 * (w * cross + cross @ cross))


def quaternion(rotation: NDArray[np.float64]) -> NDArray[np.float64]:
    """The matrix below is 4 q q', so its longest row gives q accurately."""
    trace, axis = np.trace(rotation), (rotation - rotation.T)[[2, 0, 1], [1, 2, 0]]
    products = np.empty((4, 4))
    products[0, 0], products[0, 1:], products[1:, 0] = 1 + trace, axis, axis
    products[1:, 1:] = rotation + rotation.T + (1 - trace) * np.eye(3)
    row = products[products.diagonal().argmax()]
    return np.asarray(row / np.sqrt(row @ row))
