"""From a photo to a network's input, as a checkpoint's preprocessor_config.json prescribes.

It runs in Pillow on 8-bit pixels, as in training: the rounding between the passes of a resize is part of the result.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tensight.array import asarray

# transformers' defaults for what a file leaves out. `resample` is Pillow's code: 2 is bilinear, and 3 bicubic.
_COMMON: dict[str, Any] = {
    "do_resize": True,
    "do_rescale": True,
    "do_normalize": True,
    "rescale_factor": 1 / 255,
    "size": 224,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"resample": 2, "do_center_crop": False, "image_mean": 0.5, "image_std": 0.5},
    "Bit": {
        "resample": 3,
        "do_center_crop": True,
        "crop_size": 224,
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    },
}
_LARGEST_FLOAT = 2.0  # resampling overshoots 1 a little; beyond this, floats are on another scale


def _size(key: str, value: Any, is_edge: bool = False) -> int | tuple[int, int]:
    """A (height, width), or the length of the shorter edge."""
    if isinstance(value, int):
        return value if is_edge else (value, value)
    given = {name: n for name, n in value.items() if n is not None} if isinstance(value, dict) else {}
    if given.keys() == {"height", "width"}:
        return given["height"], given["width"]
    if given.keys() == {"shortest_edge"} and key == "size":
        return int(given["shortest_edge"])
    raise ValueError(f"preprocessing: {key} = {value!r} is not supported")


def _as_pillow_image(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        if not image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits
            return image.convert("RGB")
        image = np.asarray(image)
    if not hasattr(image, "shape"):
        raise TypeError(
            f"image: expected an array or a Pillow image, not {type(image).__name__}; "
            "ts.vision.read_image reads a file"
        )
    pixels = image if isinstance(image, np.ndarray) else np.asarray(asarray(image))
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,)) or not pixels.size:
        raise ValueError(
            f"image: expected shape (H, W), (H, W, 1) or (H, W, 3), not {pixels.shape}; "
            "pass several images as a list, and normalised channels-first pixels to forward"
        )
    if pixels.dtype.kind == "f":
        if not np.abs(pixels).max() <= _LARGEST_FLOAT:
            raise ValueError("image: float pixels must be finite and in [0, 1]; divide by 255 or pass uint8")
        pixels = np.rint(pixels.clip(0, 1).astype(np.float32) * 255)
    elif pixels.dtype.name == "uint16":
        pixels = np.rint(pixels / 257)  # 65535 / 255
    elif pixels.dtype != np.uint8:
        raise TypeError(
            f"image: dtype {pixels.dtype} is not supported; use uint8, uint16, or floats in [0, 1]"
        )
    return Image.fromarray(
        pixels.astype(np.uint8).reshape(pixels.shape[:2] + (3,) * (pixels.shape[2:] == (3,)))
    )


@dataclass(frozen=True)
class Preprocessing:
    size: int | tuple[int, int] | None
    """A (height, width) to resize to, or the length of the shorter edge."""
    crop: int | tuple[int, int] | None
    resample: Image.Resampling
    scale: float
    mean: NDArray[np.float32]
    std: NDArray[np.float32]

    @classmethod
    def from_config(cls, config: dict[str, Any], default_kind: str) -> "Preprocessing":
        """`default_kind`, "ViT" or "Bit", is the image processor for a file that does not name one."""
        name = config.get("image_processor_type") or config.get("feature_extractor_type") or default_kind
        kind = name.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
        if kind not in _DEFAULTS:
            raise ValueError(f"preprocessing: image_processor_type {name!r} is not supported")
        if config.get("do_pad"):
            raise ValueError("preprocessing: do_pad is not supported")
        given = _COMMON | _DEFAULTS[kind] | {key: value for key, value in config.items() if value is not None}
        return cls(
            _size("size", given["size"], kind == "Bit") if given["do_resize"] else None,
            _size("crop_size", given.get("crop_size")) if given["do_center_crop"] else None,
            Image.Resampling(given["resample"]),
            given["rescale_factor"] if given["do_rescale"] else 1.0,
            np.asarray(given["image_mean"] if given["do_normalize"] else 0, np.float32),
            np.asarray(given["image_std"] if given["do_normalize"] else 1, np.float32),
        )

    def __call__(self, image: Any, size: tuple[int, int] | None = None) -> NDArray[np.float32]:
        """(3, height, width). `size` takes the place of both the resize and the crop."""
        picture = _as_pillow_image(image)
        if size is not None and (np.shape(size) != (2,) or min(size) < 1):
            raise ValueError(f"size must be a positive (height, width), not {size!r}")
        target, crop = (self.size, self.crop) if size is None else (size, None)
        if isinstance(target, int):
            shorter = min(picture.size)
            target = (target * picture.height // shorter, target * picture.width // shorter)
        if target is not None:
            picture = picture.resize((target[1], target[0]), self.resample)
        if isinstance(crop, tuple):
            top, left = (picture.height - crop[0]) // 2, (picture.width - crop[1]) // 2
            picture = picture.crop((left, top, left + crop[1], top + crop[0]))
        pixels = np.asarray(picture.convert("RGB")) * np.float32(self.scale)
        return np.ascontiguousarray(((pixels - self.mean) / self.std).transpose(2, 0, 1), np.float32)
