"""Nearest neighbours and mutual matches by JAX."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np


def match_call(
    a: np.ndarray, b: np.ndarray, ratio: float | None, device: str, *, transfers: bool
) -> Callable[[], np.ndarray]:
    place = _find(device)
    resident = None if transfers else jax.device_put((a, b), place)

    def call() -> np.ndarray:
        # The length must reach the host anyway, and one small download beats compacting on the device.
        partners = np.asarray(_partners(*(resident or jax.device_put((a, b), place)), ratio))
        queries = np.flatnonzero(partners >= 0)
        return np.column_stack([queries, partners[queries]])

    return call


def nearest_call(a: np.ndarray, b: np.ndarray, k: int, device: str) -> Callable[[], list[jax.Array]]:
    resident = jax.device_put((a, b), _find(device))
    return lambda: jax.block_until_ready(_nearest(*resident, k))


def _find(device: str) -> jax.Device:
    platform, _, index = device.partition(":")
    return jax.devices(platform)[int(index or 0)]


def _squared_distances(a: jax.Array, b: jax.Array) -> jax.Array:
    products = jnp.matmul(a, b.T, precision="highest" if a.dtype == jnp.float32 else None)
    a, b, products = (x.astype(jnp.float32) for x in (a, b, products))
    return (a * a).sum(1, keepdims=True) + (b * b).sum(1) - 2 * products


def _without(squared: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(squared.shape[1]) == columns[:, None], jnp.inf, squared)


@partial(jax.jit, static_argnames="ratio")
def _partners(a: jax.Array, b: jax.Array, ratio: float | None) -> jax.Array:
    squared = _squared_distances(a, b)
    first, nearest = squared.min(1), squared.argmin(1)
    keep = squared.min(0)[nearest] == first  # Cheaper than argmin, and the same unless queries tie.
    if ratio is not None:
        keep &= first < ratio**2 * _without(squared, nearest).min(1)
    return jnp.where(keep, nearest, -1)


@partial(jax.jit, static_argnames="k")
def _nearest(a: jax.Array, b: jax.Array, k: int) -> list[jax.Array]:
    squared = _squared_distances(a, b)
    if k == 2:  # Two fused reductions, in place of a general selection.
        nearest = squared.argmin(1)
        indices = jnp.stack([nearest, _without(squared, nearest).argmin(1)], 1)
        return [jnp.sqrt(jnp.take_along_axis(squared, indices, 1)), indices]
    negated, indices = jax.lax.top_k(-squared, k)
    return [jnp.sqrt(-negated), indices]
