"""LightGlue's weights, read under its authors' names and rearranged so that a layer needs fewer products."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from tensight.nn.weights import Weights

HEAD = 64
"""The channels of one attention head."""


class Linear(NamedTuple):
    weight: Any
    """(outputs, inputs)."""
    bias: Any


class Block(NamedTuple):
    """Attention, and then an MLP of each token beside its message."""

    from_token: Linear
    """The token's own term of the MLP's hidden layer, its values, and then its queries and keys.

    In cross-attention the queries are also the keys.
    """
    from_message: Linear
    """The attention's output projection and the message's term of the hidden layer, as one matrix."""
    norm: Any
    """(2, hidden): the layer norm's gain and bias."""
    to_token: Linear


class Layer(NamedTuple):
    within: Block
    across: Block
    to_state: Linear
    """Two logits: that a token's outcome is settled, and that it has a match."""
    to_descriptor: Linear
    least_settled: Any
    """(1,): the logit from which a token counts as settled."""


class Checkpoint(NamedTuple):
    embedding: Linear | None
    """None if descriptors are as wide as tokens."""
    frequencies: Any
    """(2, HEAD / 2): from a position to the rotary encoding's angles."""
    layers: tuple[Layer, ...]


def _linear(weights: Weights, name: str, outputs: int, inputs: int | None) -> Linear:
    return Linear(
        weights.tensor(f"{name}.weight", (outputs, inputs)), weights.tensor(f"{name}.bias", (outputs,))
    )


def _stacked(*parts: Linear) -> Linear:
    return Linear(*map(np.concatenate, zip(*parts, strict=True)))


def _self_projections(joined: Linear) -> list[Linear]:
    """Values, queries and keys, which the checkpoint interleaves.

    The rotary encoding turns neighbouring channels together. Here they lie half a head apart, so that it reads
    contiguous runs. Queries and keys are reordered alike, which leaves their products as they were.
    """
    rows = np.arange(len(joined.bias)).reshape(-1, HEAD // 2, 2, 3)
    orders = rows[..., 2], rows[..., 0].swapaxes(1, 2), rows[..., 1].swapaxes(1, 2)
    return [Linear(joined.weight[order.ravel()], joined.bias[order.ravel()]) for order in orders]


def _block(weights: Weights, name: str, projections: list[Linear], output: str, width: int) -> Block:
    message = _linear(weights, f"{name}.{output}", width, width)
    hidden = _linear(weights, f"{name}.ffn.0", 2 * width, 2 * width)
    of_token, of_message = np.split(hidden.weight, 2, axis=1)
    return Block(
        _stacked(Linear(of_token, hidden.bias), *projections),
        Linear(of_message @ message.weight, of_message @ message.bias),
        np.stack([weights.tensor(f"{name}.ffn.1.{part}", (2 * width,)) for part in ("weight", "bias")]),
        _linear(weights, f"{name}.ffn.3", width, 2 * width),
    )


def _layer(weights: Weights, pattern: str, number: int, depth: int, width: int) -> Layer:
    within, across = (pattern.format(number=number, kind=kind) for kind in ("self_attn", "cross_attn"))
    joined = _linear(weights, f"{within}.Wqkv", 3 * width, width)
    shared = [_linear(weights, f"{across}.{part}", width, width) for part in ("to_v", "to_qk")]
    matchable = _linear(weights, f"log_assignment.{number}.matchability", 1, width)
    # The last layer has no confidence, and its first logit is never read.
    settled = (
        matchable if number == depth - 1 else _linear(weights, f"token_confidence.{number}.token.0", 1, width)
    )
    final = _linear(weights, f"log_assignment.{number}.final_proj", width, width)
    confidence = 0.8 + 0.1 * math.exp(-4 * number / depth)
    return Layer(
        _block(weights, within, _self_projections(joined), "out_proj", width),
        _block(weights, across, shared, "to_out", width),
        _stacked(settled, matchable),
        Linear(*(part / math.sqrt(math.sqrt(width)) for part in final)),
        np.array([math.log(confidence / (1 - confidence))], np.float32),
    )


def read_checkpoint(weights: Weights) -> Checkpoint:
    frequencies = weights.tensor("posenc.Wr.weight", (HEAD // 2, 2))
    width = len(weights.tensor("log_assignment.0.final_proj.bias", (None,)))
    if not width or width % HEAD:
        raise ValueError(f"LightGlue's tokens must be whole heads of {HEAD} channels, not {width} channels")
    depth = next(n for n in itertools.count() if f"log_assignment.{n}.final_proj.bias" not in weights)
    # The authors' first files, SuperPoint's among them, have the layer's number last.
    pattern = "{kind}.{number}" if "self_attn.0.Wqkv.bias" in weights else "transformers.{number}.{kind}"
    return Checkpoint(
        _linear(weights, "input_proj", width, None) if "input_proj.weight" in weights else None,
        np.ascontiguousarray(frequencies.T),
        tuple(_layer(weights, pattern, number, depth, width) for number in range(depth)),
    )
