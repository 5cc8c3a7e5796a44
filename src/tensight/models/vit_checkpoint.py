"""A Vision Transformer's tensors, read from transformers' layout and folded for inference."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight.nn.layers import Dense
from tensight.nn.weights import Weights


class LayerNormWeights(NamedTuple):
    weight: NDArray[np.float32]
    bias: NDArray[np.float32]


class EncoderBlock(NamedTuple):
    attention_norm: LayerNormWeights
    qkv: Dense
    attention_out: Dense
    mlp_norm: LayerNormWeights
    mlp_in: Dense
    mlp_out: Dense


class ViTCheckpoint(NamedTuple):
    family: str
    patch_size: int
    heads: int
    eps: float
    embedding: Dense
    class_token: NDArray[np.float32]
    """With its position embedding added."""
    positions: NDArray[np.float32]
    """The patches' position embeddings, (rows, columns, hidden), at the size that the model was trained on."""
    blocks: tuple[EncoderBlock, ...]
    norm: LayerNormWeights
    classifier: Dense | None
    labels: tuple[str, ...]


class _Architecture(NamedTuple):
    """What differs between the architectures: the default `eps`, and the names of a block's tensors."""

    eps: float
    attention_norm: str
    mlp_norm: str
    mlp_in: str
    mlp_out: str
    layer_scales: tuple[str | None, str | None] = (None, None)


_ARCHITECTURES = {
    "dinov2": _Architecture(1e-6, "norm1", "norm2", "mlp.fc1", "mlp.fc2", ("layer_scale1", "layer_scale2")),
    "vit": _Architecture(1e-12, "layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
}
_REQUIRED_SETTINGS = {"hidden_act": "gelu", "num_channels": 3, "use_swiglu_ffn": False}
_DEFAULT_SIZES = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}


def _checked_config(config: dict[str, Any]) -> dict[str, Any]:
    """The configuration with transformers' defaults filled in."""
    if config.get("model_type") not in _ARCHITECTURES:
        raise ValueError(
            f'ViT: model_type {config.get("model_type")!r} is not supported; use "dinov2" or "vit"'
        )
    for key, only in _REQUIRED_SETTINGS.items():
        if config.get(key, only) != only:
            raise ValueError(f"ViT: {key} = {config[key]!r} is not supported, only {only!r}")
    sizes = _DEFAULT_SIZES | {"image_size": 224, "patch_size": 14 if config["model_type"] == "dinov2" else 16}
    config = sizes | config
    for key in sizes:
        if not isinstance(config[key], int) or config[key] < 1:
            raise ValueError(f"ViT: {key} = {config[key]!r} is not supported, only one positive integer")
    if config["hidden_size"] % config["num_attention_heads"]:
        raise ValueError("ViT: hidden_size must be a multiple of num_attention_heads")
    return config


def _norm(weights: Weights, name: str, hidden: int) -> LayerNormWeights:
    return LayerNormWeights(*((weights.tensor(f"{name}.{part}", (hidden,))) for part in ("weight", "bias")))


def _linear(weights: Weights, name: str, shape: tuple[int, ...], scale: str | None = None) -> Dense:
    """`scale` names a LayerScale that follows the layer, and is folded into it."""
    weight, bias = weights.tensor(f"{name}.weight", shape), weights.tensor(f"{name}.bias", shape[:1])
    if scale is not None:
        factors = weights.tensor(f"{scale}.lambda1", bias.shape)
        weight, bias = weight * factors[:, None], bias * factors
    return Dense(weight.reshape(len(weight), -1), bias)


def _qkv(weights: Weights, name: str, hidden: int, has_bias: bool) -> Dense:
    """The query, key and value projections as one layer."""
    parts = [f"{name}.{part}" for part in ("query", "key", "value")]
    matrices = [weights.tensor(f"{part}.weight", (hidden, hidden)) for part in parts]
    biases = [
        weights.tensor(f"{part}.bias", (hidden,)) if has_bias else np.zeros(hidden, np.float32)
        for part in parts
    ]
    return Dense(np.concatenate(matrices), np.concatenate(biases))


def _block(weights: Weights, name: str, config: dict[str, Any]) -> EncoderBlock:
    family, hidden = _ARCHITECTURES[config["model_type"]], config["hidden_size"]
    first, second = (scale and f"{name}.{scale}" for scale in family.layer_scales)
    (inner,) = weights.tensor(f"{name}.{family.mlp_in}.bias", (None,)).shape
    return EncoderBlock(
        _norm(weights, f"{name}.{family.attention_norm}", hidden),
        _qkv(weights, f"{name}.attention.attention", hidden, config.get("qkv_bias", True)),
        _linear(weights, f"{name}.attention.output.dense", (hidden, hidden), first),
        _norm(weights, f"{name}.{family.mlp_norm}", hidden),
        _linear(weights, f"{name}.{family.mlp_in}", (inner, hidden)),
        _linear(weights, f"{name}.{family.mlp_out}", (hidden, inner), second),
    )


def read_checkpoint(weights: Weights) -> ViTCheckpoint:
    config = _checked_config(weights.config("config.json"))
    family, hidden, patch = config["model_type"], config["hidden_size"], config["patch_size"]
    # A model saved with a head keeps its backbone under the family's name.
    root = f"{family}." if f"{family}.embeddings.cls_token" in weights else ""
    side = config["image_size"] // patch
    class_token = weights.tensor(f"{root}embeddings.cls_token", (1, 1, hidden))
    positions = weights.tensor(f"{root}embeddings.position_embeddings", (1, 1 + side * side, hidden))
    classifier, labels = None, tuple[str, ...]()
    if "classifier.weight" in weights:
        (count,) = weights.tensor("classifier.bias", (None,)).shape
        classifier = _linear(weights, "classifier", (count, hidden * (2 if family == "dinov2" else 1)))
        labels = tuple(config.get("id2label", {}).get(str(n), f"LABEL_{n}") for n in range(count))
    return ViTCheckpoint(
        family,
        patch,
        config["num_attention_heads"],
        config.get("layer_norm_eps", _ARCHITECTURES[family].eps),
        _linear(weights, f"{root}embeddings.patch_embeddings.projection", (hidden, 3, patch, patch)),
        (class_token + positions[:, :1]),
        positions[0, 1:].reshape(side, side, hidden),
        tuple(
            _block(weights, f"{root}encoder.layer.{n}", config) for n in range(config["num_hidden_layers"])
        ),
        _norm(weights, f"{root}layernorm", hidden),
        classifier,
        labels,
    )
