"""The tasks that find which photos look alike: a global descriptor for each, then their nearest neighbours."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight.array import on
from tensight.backends import Device
from tensight.collection.folder import PhotoBytes
from tensight.collection.pictures import thumbnail
from tensight.collection.settings import model_digest
from tensight.collection.summary import Skipped
from tensight.models.vit import ViT
from tensight.ops.neighbors.nearest import nearest

_SIDE = 224  # of the network's input


@lru_cache(maxsize=1)
def _model(source: str, digest: str, device: Device) -> ViT:
    if model_digest(source) != digest:
        raise RuntimeError(f"a worker has other weights at {source}; give it the same ones")
    return ViT.from_pretrained(source, device=device)


class GlobalDescriptorTask(NamedTuple):
    """A photo's global descriptor is the ViT's class token of the whole photo, upright."""

    model: str
    digest: str

    def prepare(self, source: PhotoBytes | Skipped) -> NDArray[np.generic]:
        if isinstance(source, Skipped):
            raise OSError(f"{source.name} can no longer be read: {source.reason}")
        return thumbnail(source, 2 * _SIDE).pixels

    def work(self, pixels: NDArray[np.generic], device: Device) -> Iterator[NDArray[np.float32]]:
        yield _model(self.model, self.digest, device)(pixels, (_SIDE, _SIDE)).class_token


class NearestPhotosTask(NamedTuple):
    """Among rows that stand for photos: their global descriptors, or their positions."""

    neighbours: int
    metric: Literal["cosine", "l2"] = "cosine"

    def prepare(self, descriptors: NDArray[np.float32]) -> NDArray[np.float32]:
        return descriptors

    def work(self, descriptors: NDArray[np.float32], device: Device) -> Iterator[NDArray[np.int32]]:
        """Each photo's nearest photos, which may include itself."""
        with on(device):
            wanted = min(self.neighbours + 1, len(descriptors))
            indices: NDArray[Any] = nearest(descriptors, descriptors, wanted, metric=self.metric).indices
        yield indices
