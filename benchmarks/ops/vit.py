"""Rows for `ts.nn.ViT`: DINOv2-small's architecture with seeded weights, from normalised pixels to tokens."""

import json
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tensight as ts
from benchmarks.machine import core_count, native_device
from benchmarks.row import CannotRunError, Contest, Contestant, Device, Row, Target, Work, require
from benchmarks.timing import device_wait
from tensight.nn import ViT

HIDDEN, LAYERS, HEADS, PATCH, SIDE, EPS = 384, 12, 6, 14, 518, 1e-6
TOKENS = 1 + (SIDE // PATCH) ** 2
_PROJECTION = "embeddings.patch_embeddings.projection"


def _tensors() -> dict[str, np.ndarray]:
    rng, tensors = np.random.default_rng(0), {}

    def add(name: str, shape: tuple[int, ...], mean: float = 0, spread: float = 0.04) -> None:
        tensors[name] = rng.standard_normal(shape, np.float32) * spread + mean

    def layer(name: str, *shape: int) -> None:
        add(f"{name}.weight", shape, mean=len(shape) == 1)
        add(f"{name}.bias", shape[:1])

    add("embeddings.cls_token", (1, 1, HIDDEN))
    add("embeddings.position_embeddings", (1, TOKENS, HIDDEN))
    layer(_PROJECTION, HIDDEN, 3, PATCH, PATCH)
    layer("layernorm", HIDDEN)
    for block in (f"encoder.layer.{n}" for n in range(LAYERS)):
        for part in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layer(f"{block}.attention.{part}", HIDDEN, HIDDEN)
        layer(f"{block}.mlp.fc1", 4 * HIDDEN, HIDDEN)
        layer(f"{block}.mlp.fc2", HIDDEN, 4 * HIDDEN)
        for n in (1, 2):
            layer(f"{block}.norm{n}", HIDDEN)
            add(f"{block}.layer_scale{n}.lambda1", (HIDDEN,), mean=0.5)
    return tensors


def _ours(tensors: dict[str, np.ndarray], device: Device) -> ViT:
    from safetensors.numpy import save_file

    config = {
        "model_type": "dinov2", "hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS,
        "patch_size": PATCH, "image_size": SIDE, "layer_norm_eps": EPS,
    }  # fmt: skip
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, Path(folder, "model.safetensors"))
        Path(folder, "config.json").write_text(json.dumps(config))
        return ViT.from_pretrained(folder, device=str(device))


def _torch_model(tensors: dict[str, np.ndarray], native: str) -> Callable[[Any], Any]:
    """As the authors' model runs: one product for q, k and v, and PyTorch's fused attention."""
    import torch
    from torch.nn import functional

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    w = {name: torch.from_numpy(x).to(native) for name, x in tensors.items()}
    blocks = [f"encoder.layer.{n}" for n in range(LAYERS)]
    for block in blocks:
        for kind in ("weight", "bias"):
            parts = [w[f"{block}.attention.attention.{part}.{kind}"] for part in ("query", "key", "value")]
            w[f"{block}.qkv.{kind}"] = torch.cat(parts)

    def dense(x: Any, name: str) -> Any:
        return functional.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        return functional.layer_norm(x, (HIDDEN,), w[f"{name}.weight"], w[f"{name}.bias"], EPS)

    def model(pixels: Any) -> Any:
        x = functional.conv2d(pixels, w[f"{_PROJECTION}.weight"], w[f"{_PROJECTION}.bias"], PATCH)
        x = torch.cat([w["embeddings.cls_token"].expand(len(x), 1, HIDDEN), x.flatten(2).mT], 1)
        x = x + w["embeddings.position_embeddings"]
        for block in blocks:
            qkv = dense(norm(x, f"{block}.norm1"), f"{block}.qkv").view(len(x), TOKENS, 3, HEADS, -1)
            mixed = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
            mixed = dense(mixed.transpose(1, 2).flatten(2), f"{block}.attention.output.dense")
            x = x + mixed * w[f"{block}.layer_scale1.lambda1"]
            inner = functional.gelu(dense(norm(x, f"{block}.norm2"), f"{block}.mlp.fc1"))
            x = x + dense(inner, f"{block}.mlp.fc2") * w[f"{block}.layer_scale2.lambda1"]
        return norm(x, "layernorm")[:, 1:]

    return model


def _onnx_session(tensors: dict[str, np.ndarray], count: int) -> Any:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    nodes, constants = [], []

    def node(operator: str, *inputs: Any, **attributes: Any) -> str:
        names = []
        for x in inputs:
            if isinstance(x, np.ndarray):
                constants.append(numpy_helper.from_array(np.ascontiguousarray(x), f"c{len(constants)}"))
            names.append(x if isinstance(x, str) else constants[-1].name)
        nodes.append(helper.make_node(operator, names, [output := f"n{len(nodes)}"], **attributes))
        return output

    def dense(x: str, name: str) -> str:
        return node("Add", node("MatMul", x, tensors[f"{name}.weight"].T), tensors[f"{name}.bias"])

    def norm(x: str, name: str) -> str:
        return node("LayerNormalization", x, tensors[f"{name}.weight"], tensors[f"{name}.bias"], epsilon=EPS)

    x = node(
        "Conv", "pixels", *(tensors[f"{_PROJECTION}.{n}"] for n in ("weight", "bias")), strides=[PATCH] * 2
    )
    x = node("Transpose", node("Reshape", x, np.int64([count, HIDDEN, -1])), perm=[0, 2, 1])
    x = node("Concat", tensors["embeddings.cls_token"].repeat(count, 0), x, axis=1)
    x = node("Add", x, tensors["embeddings.position_embeddings"])
    for block in (f"encoder.layer.{n}" for n in range(LAYERS)):
        normed = norm(x, f"{block}.norm1")
        qkv = [dense(normed, f"{block}.attention.attention.{part}") for part in ("query", "key", "value")]
        mixed = node("Attention", *qkv, q_num_heads=HEADS, kv_num_heads=HEADS)
        mixed = dense(mixed, f"{block}.attention.output.dense")
        x = node("Add", x, node("Mul", mixed, tensors[f"{block}.layer_scale1.lambda1"]))
        mixed = dense(node("Gelu", dense(norm(x, f"{block}.norm2"), f"{block}.mlp.fc1")), f"{block}.mlp.fc2")
        x = node("Add", x, node("Mul", mixed, tensors[f"{block}.layer_scale2.lambda1"]))
    output = helper.make_tensor_value_info(norm(x, "layernorm"), TensorProto.FLOAT, None)
    pixels = helper.make_tensor_value_info("pixels", TensorProto.FLOAT, (count, 3, SIDE, SIDE))
    graph = helper.make_graph(nodes, "peer", [pixels], [output], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = core_count()
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _contest(device: Device, count: int) -> Contest:
    tensors, native = _tensors(), native_device(device)
    pixels = np.random.default_rng(1).standard_normal((count, 3, SIDE, SIDE), np.float32)
    try:
        import torch

        model = _ours(tensors, device)
    except ModuleNotFoundError as error:
        raise CannotRunError(f"{error.name} is not installed") from None
    expected = _torch_model(tensors, "cpu")(torch.from_numpy(pixels[-1:])).numpy()[0]

    def check(tokens: np.ndarray) -> str:
        error = np.linalg.norm(tokens[-1].reshape(expected.shape) - expected) / np.linalg.norm(expected)
        require(error <= 1e-4, f"error {error:.1e}")
        return f"error {error:.1e}"

    def pytorch(compiled: bool) -> Contestant:
        function, x = _torch_model(tensors, native), torch.from_numpy(pixels).to(native)
        wait = (lambda: None) if native == "cpu" else device_wait(native)
        if compiled:
            torch.compiler.reset()
            function = torch.compile(function, dynamic=False)

        def call() -> Any:
            tokens = function(x)
            wait()
            return tokens

        return Contestant(call, lambda tokens: check(tokens.cpu().numpy()))

    def onnx_runtime() -> Contestant:
        call = partial(_onnx_session(tensors, count).run, None, {"pixels": pixels})
        return Contestant(call, lambda outputs: check(outputs[0][:, 1:]))

    peers: dict[str, Callable[[], Contestant]] = {}
    if native:
        peers["PyTorch"] = partial(pytorch, False)
    if device.kind == "cuda":
        peers["torch.compile"] = partial(pytorch, True)
    if device.kind == "cpu":
        peers["ONNX Runtime"] = onnx_runtime
    call = partial(model.forward, ts.asarray(pixels, device=str(device)))
    return Contest(Contestant(call, lambda output: check(np.asarray(output.patch_tokens))), peers)


def rows(device: Device) -> Iterator[Row]:
    target = {"cuda": Target(2, 3.5), "cpu": Target(0.9, 0.9)}.get(device.kind)
    weights = HIDDEN * (3 * PATCH**2 + LAYERS * 12 * HIDDEN)
    operations = 2 * TOKENS * (weights + LAYERS * 2 * TOKENS * HIDDEN)
    for count in (1, 8) if device.kind == "cuda" else (1,):
        work = Work(count * operations, 4 * (weights + count * (3 * SIDE**2 + TOKENS * HIDDEN)))
        name = f"DINOv2-small, {SIDE}x{SIDE}, batch of {count}, float32"
        yield Row(name, partial(_contest, device, count), work, target)
