"""Random descriptor sets for the match and nearest rows."""

from dataclasses import dataclass

import numpy as np

from benchmarks.row import Device, Work


@dataclass(frozen=True)
class Descriptors:
    queries: int
    targets: int
    width: int = 128
    dtype: str = "float32"
    metric: str = "l2"
    planted: bool = False  # Half the queries are noisy copies of targets, as in overlapping photos.

    def __str__(self) -> str:
        kind = "bytes, Hamming" if self.metric == "hamming" else self.dtype
        planted = ", half planted" if self.planted else ""
        return f"{self.queries} x {self.targets} x {self.width} {kind}{planted}"

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        shape = (self.queries + self.targets, self.width)
        both = rng.integers(0, 256, shape) if self.dtype == "uint8" else rng.standard_normal(shape)
        a, b = np.split(both, [self.queries])
        if self.planted:
            chosen = rng.permutation(self.queries)[: self.queries // 2]
            # Some queries share a partner, which gives the mutual test pairs to reject.
            a[chosen] = self._add_noise(b[rng.integers(0, self.targets, len(chosen))], rng)
        return a.astype(self.dtype), b.astype(self.dtype)

    def work(self, device: Device) -> Work:
        itemsize = np.dtype(self.dtype).itemsize
        # Hamming takes an xor and a count for each 32-bit word, where l2 takes a multiply and an add.
        terms = self.width / 4 if self.metric == "hamming" else self.width
        return Work(
            operations=2 * self.queries * self.targets * terms,
            bytes=(self.queries + self.targets) * self.width * itemsize,
            dtype="float16" if device.kind == "cuda" else "float32",  # for the coarse search on tensor cores
        )

    def _add_noise(self, partners: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.metric == "hamming":
            return partners ^ np.packbits(rng.random((len(partners), 8 * self.width)) < 0.1, axis=1)
        noisy = partners + rng.normal(0, partners.std() / 2, partners.shape)
        return noisy.clip(0, 255) if self.dtype == "uint8" else noisy
