"""Vision Transformers: DINOv2 and the classic ViT."""

import os
from collections.abc import Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tensight.array import Array, asarray, operands
from tensight.array.recording import recording
from tensight.array.typing import AnyArray, ArrayT, HostData
from tensight.backends import Device, get_device
from tensight.models.vit_checkpoint import EncoderBlock, LayerNormWeights, ViTCheckpoint, read_checkpoint
from tensight.models.vit_preprocessing import Preprocessing
from tensight.nn.base import compile_network
from tensight.nn.weights import load_weights
from tensight.ops.attention import multi_head_attention
from tensight.ops.elementwise.api import gelu
from tensight.ops.reduction.api import mean
from tensight.ops.reduction.normalization import layer_norm
from tensight.ops.resample import resize
from tensight.ops.shape.joining import concatenate
from tensight.ops.shape.views import broadcast_to

_Images: TypeAlias = Image.Image | AnyArray | Sequence[Image.Image | AnyArray]

_DTYPES = ("float32", "float16", "bfloat16")


class ViTOutput(NamedTuple, Generic[ArrayT]):
    """float32 arrays, with a batch axis first if the input had one."""

    class_token: ArrayT
    """(hidden,), after the last layer norm."""
    patch_tokens: ArrayT
    """(rows, columns, hidden), after the last layer norm."""
    logits: ArrayT | None
    """(classes,), or None if the checkpoint has no classifier."""


class ViT:
    """DINOv2 or the classic Vision Transformer, for inference. Make one with `from_pretrained`.

    Attributes:
        patch_size: The side of a patch, in pixels.
        labels: The name of each logit's class; empty without a classifier.
    """

    def __init__(
        self, checkpoint: ViTCheckpoint, preprocessing: Preprocessing | None, dtype: str, device: Device
    ) -> None:
        self.patch_size, self.labels = checkpoint.patch_size, checkpoint.labels
        self.dtype, self.device = dtype, device
        self._checkpoint, self._preprocessing = checkpoint, preprocessing
        self._compiled = compile_network(self._run)

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled functions cannot be pickled, so a copy compiles its own."""
        return type(self), (self._checkpoint, self._preprocessing, self.dtype, self.device)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        dtype: Literal["float32", "float16", "bfloat16"] = "float32",
        device: str | Device = "auto",
    ) -> "ViT":
        """Load a checkpoint in transformers' layout, whose `model_type` is "dinov2" or "vit".

        Args:
            source: A Hugging Face hub name such as "facebook/dinov2-small", or a folder with the weights,
                config.json and, unless only `forward` is used, preprocessor_config.json.
            dtype: "float32", "float16" or "bfloat16", for the weights and activations.
            device: Where the model runs.

        Returns:
            A `ViT`. Call it on a photo.

        >>> ts.nn.ViT.from_pretrained("facebook/dinov2-small")(photo).class_token.shape  # doctest: +SKIP
        (384,)
        >>> ts.nn.ViT.from_pretrained("./missing")
        Traceback (most recent call last):
        FileNotFoundError: there are no weights at ./missing
        """
        if dtype not in _DTYPES:
            raise ValueError(f"ViT: dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
        place, weights = get_device(device), load_weights(source)
        checkpoint = read_checkpoint(weights)
        try:
            config = weights.config("preprocessor_config.json")
        except FileNotFoundError:
            return cls(checkpoint, None, dtype, place)
        preprocessing = Preprocessing.from_config(config, "Bit" if checkpoint.family == "dinov2" else "ViT")
        return cls(checkpoint, preprocessing, dtype, place)

    def __call__(
        self, images: _Images, size: tuple[int, int] | None = None
    ) -> ViTOutput[NDArray[np.float32]]:
        """`forward(preprocess(images, size))`: from a photo, or a list of them, to NumPy arrays."""
        return self.forward(self.preprocess(images, size))

    def preprocess(self, images: _Images, size: tuple[int, int] | None = None) -> NDArray[np.float32]:
        """Resize, crop and normalise on the host.

        Args:
            images: A Pillow image; an (H, W) or (H, W, 3) array of uint8, uint16 or floats in [0, 1]; or a list.
            size: Resize the whole image to this (height, width), in place of the checkpoint's resize and crop.

        Returns:
            Pixels for `forward`: (3, height, width), or a batch of those for a list.
        """
        if self._preprocessing is None:
            raise ValueError(
                "ViT: the checkpoint has no preprocessor_config.json; pass normalised pixels to forward"
            )
        if not isinstance(images, list | tuple):
            return self._preprocessing(images, size)
        batch = [self._preprocessing(image, size) for image in images]
        if len({pixels.shape for pixels in batch}) != 1:
            raise ValueError("ViT: a list needs at least one image, and all must come to one size")
        return np.stack(batch)

    def forward(self, pixels: ArrayT | HostData) -> ViTOutput[ArrayT]:
        """Run the network. Inside `ts.compile` it runs where that function does.

        Args:
            pixels: Normalised floats of shape (3, height, width), with or without a batch axis before. Any size
                will do; pixels beyond the last whole patch are ignored.

        Returns:
            A `ViTOutput` whose arrays are of the same library as `pixels`, and on its device.
        """
        (x,), restore = operands("ViT", pixels)
        if x.ndim not in (3, 4) or x.shape[-3] != 3 or min(x.shape[-2:]) < self.patch_size or not x.size:
            raise ValueError(
                f"ViT: pixels must be (3, height, width) or a batch of those, at least {self.patch_size} "
                f"high and wide, not {x.shape}"
            )
        if "float" not in str(x.dtype):
            raise TypeError(f"ViT: forward takes normalised floats, not {x.dtype}; call the model on a photo")
        if recording.get() is not None:
            return self._run(x)
        results = self._compiled(x.to(self.device))
        restored: list[Any] = [None if y is None else restore(y.to(x.device)) for y in results]
        return ViTOutput(*restored)

    def _run(self, pixels: Array) -> ViTOutput[Any]:
        model, batch = self._checkpoint, pixels if pixels.ndim == 4 else pixels[None]
        rows, columns = (n // self.patch_size for n in pixels.shape[-2:])
        x = self._embed(batch, rows, columns)
        for block in model.blocks:
            x = self._block(x, block)
        x = self._norm(x, model.norm)
        class_token, patches, logits = x[:, 0], x[:, 1:], None
        if model.classifier is not None:
            pooled = (
                concatenate([class_token, mean(patches, 1)], 1) if model.family == "dinov2" else class_token
            )
            logits = model.classifier.apply(pooled)
        results = (class_token, patches.reshape(x.shape[0], rows, columns, -1), logits)
        return ViTOutput(
            *(None if y is None else (y if pixels.ndim == 4 else y[0]).astype("float32") for y in results)
        )

    def _embed(self, pixels: Array, rows: int, columns: int) -> Any:
        """The class token and the patches' tokens. Patches do not overlap, so their convolution is one matmul."""
        model, side, count = self._checkpoint, self.patch_size, pixels.shape[0]
        whole = asarray(pixels[..., : rows * side, : columns * side], self.dtype)
        patches = whole.reshape(count, 3, rows, side, columns, side).transpose(0, 2, 4, 1, 3, 5)
        positions = asarray(model.positions)
        if positions.shape[:2] != (rows, columns):
            positions = resize(positions, (rows, columns), mode="bicubic", layout="channels_last")
        tokens = model.embedding.apply(patches.reshape(count, rows * columns, -1))
        tokens = tokens + asarray(positions.reshape(rows * columns, -1), self.dtype)
        class_token = broadcast_to(asarray(model.class_token, self.dtype), (count, 1, tokens.shape[2]))
        return concatenate([class_token, tokens], 1)

    def _norm(self, x: Array, layer: LayerNormWeights) -> Any:
        return layer_norm(
            x, asarray(layer.weight, x.dtype), asarray(layer.bias, x.dtype), eps=self._checkpoint.eps
        )

    def _block(self, x: Array, block: EncoderBlock) -> Any:
        qkv, hidden = block.qkv.apply(self._norm(x, block.attention_norm)), x.shape[-1]
        q, k, v = (qkv[..., start : start + hidden] for start in (0, hidden, 2 * hidden))
        x = x + block.attention_out.apply(multi_head_attention(q, k, v, self._checkpoint.heads))
        return x + block.mlp_out.apply(gelu(block.mlp_in.apply(self._norm(x, block.mlp_norm))))
