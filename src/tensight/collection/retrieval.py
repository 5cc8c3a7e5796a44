"""The tasks that find which photos look alike: a signature for each, and then the nearest signatures."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight.array import on
from tensight.backends import Device
from tensight.collection.folder import Source
from tensight.collection.pictures import decode
from tensight.collection.recipe import model_digest
from tensight.collection.summary import Skipped
from tensight.models.vit import ViT
from tensight.ops.neighbors.nearest import nearest

_SIDE = 224


@lru_cache(maxsize=1)
def _model(source: str, digest: str, device: Device) -> ViT:
    if model_digest(source) != digest:
        raise RuntimeError(f"a worker has other weights at {source}; give it the same ones")
    return ViT.from_pretrained(source, device=device)


class Signing(NamedTuple):
    """A signature is the class token of the whole photo, upright."""

    model: str
    digest: str

    def prepare(self, source: Source | Skipped) -> NDArray[np.generic]:
        if isinstance(source, Skipped):
            raise OSError(f"{source.name} can no longer be read: {source.reason}")
        return decode(source._replace(contents=source.contents[:1]), 2 * _SIDE, grey=False).pixels

    def work(self, pixels: NDArray[np.generic], device: Device) -> Iterator[NDArray[np.float32]]:
        yield _model(self.model, self.digest, device)(pixels, (_SIDE, _SIDE)).class_token


class Ranking(NamedTuple):
    neighbours: int

    def prepare(self, signatures: NDArray[np.float32]) -> NDArray[np.float32]:
        return signatures

    def work(self, signatures: NDArray[np.float32], device: Device) -> Iterator[NDArray[np.int32]]:
        """Each photo's nearest photos, which may include itself."""
        with on(device):
            wanted = min(self.neighbours + 1, len(signatures))
            found = nearest(signatures, signatures, wanted, metric="cosine")
        yield found.indices
