"""Seeded checkpoints of Vision Transformers, and what they compute in float64."""

import json
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from support.products import reference_attention
from support.reference import ACTIVATIONS, conv2d, exact, layer_norm, linear, resize


class Sizes(NamedTuple):
    hidden: int
    inner: int
    heads: int
    layers: int
    patch: int
    side: int
    classes: int
    spread: float
    """The weights' standard deviation."""


SMALL, BASE = Sizes(32, 64, 2, 2, 4, 16, 5, 0.2), Sizes(768, 3072, 12, 12, 16, 224, 1000, 0.03)
EPS = 1e-3
NAMES = {
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
}


def save(folder, family="dinov2", classifier=False, processor=(), sizes=SMALL, **changes):
    """Writes a small checkpoint, and returns its tensors without the backbone's prefix."""
    hidden, inner, heads, layers, patch, side, classes, spread = sizes
    rng = np.random.default_rng(0)
    shapes = {
        "embeddings.cls_token": (1, 1, hidden),
        "embeddings.position_embeddings": (1, 1 + (side // patch) ** 2, hidden),
    }
    weights = {"embeddings.patch_embeddings.projection": (hidden, 3, patch, patch), "layernorm": (hidden,)}
    for block in (f"encoder.layer.{n}" for n in range(layers)):
        for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
            weights[f"{block}.attention.{part}"] = (hidden, hidden)
        block_shapes = [(hidden,), (hidden,), (inner, hidden), (hidden, inner)]
        weights |= {f"{block}.{name}": size for name, size in zip(NAMES[family], block_shapes, strict=True)}
        if family == "dinov2":
            shapes |= {f"{block}.layer_scale{n}.lambda1": (hidden,) for n in (1, 2)}
    if classifier:
        weights["classifier"] = (classes, hidden * (2 if family == "dinov2" else 1))
    for name, shape in weights.items():
        shapes[f"{name}.weight"] = shape
        if changes.get("qkv_bias", True) or "attention.attention" not in name:
            shapes[f"{name}.bias"] = shape[:1]
    tensors = {
        name: rng.normal(len(shape) == 1 and "bias" not in name, spread, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    root = f"{family}." if classifier else ""
    saved = {name if name.startswith("classifier") else root + name: x for name, x in tensors.items()}
    save_file(saved, folder / "model.safetensors")
    config = {
        "model_type": family, "hidden_size": hidden, "num_attention_heads": heads, "num_hidden_layers": layers,
        "patch_size": patch, "image_size": side, "layer_norm_eps": EPS,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config | changes))
    if processor is not None:
        settings = {"size": side, "crop_size": side} | dict(processor)
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return tensors


def reference(tensors, family, pixels, sizes=SMALL):
    """The class token, patch tokens and logits."""

    def layer(name):
        return tensors[f"{name}.weight"], tensors.get(f"{name}.bias")

    def norm(x, name):
        weight, bias = layer(name)
        return layer_norm(x, eps=EPS) * weight + bias

    def split_heads(x):
        return x.reshape(*x.shape[:2], sizes.heads, -1).swapaxes(1, 2)

    x = conv2d(pixels, *layer("embeddings.patch_embeddings.projection"), sizes.patch)
    (batch, hidden, *grid), positions = x.shape, exact(tensors["embeddings.position_embeddings"])
    x += resize(positions[:, 1:].mT.reshape(1, hidden, sizes.side // sizes.patch, -1), grid, "bicubic")
    first = (tensors["embeddings.cls_token"] + positions[:, :1]).repeat(batch, 0)
    x = np.concatenate([first, x.reshape(batch, hidden, -1).mT], 1)
    for block in (f"encoder.layer.{n}" for n in range(sizes.layers)):
        norm1, norm2, fc1, fc2 = (f"{block}.{name}" for name in NAMES[family])
        parts = [layer(f"{block}.attention.attention.{part}") for part in ("query", "key", "value")]
        y = reference_attention(*(split_heads(linear(norm(x, norm1), *part)) for part in parts))
        y = linear(y.swapaxes(1, 2).reshape(x.shape), *layer(f"{block}.attention.output.dense"))
        x = x + y * tensors.get(f"{block}.layer_scale1.lambda1", 1)
        y = linear(ACTIVATIONS["gelu"](linear(norm(x, norm2), *layer(fc1))), *layer(fc2))
        x = x + y * tensors.get(f"{block}.layer_scale2.lambda1", 1)
    x = norm(x, "layernorm")
    pooled = np.concatenate([x[:, 0], x[:, 1:].mean(1)], 1) if family == "dinov2" else x[:, 0]
    logits = linear(pooled, *layer("classifier")) if "classifier.weight" in tensors else None
    return x[:, 0], x[:, 1:].reshape(batch, *grid, hidden), logits
