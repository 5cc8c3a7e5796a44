"""Rows for whole models from ONNX files. The exports are kept in the system's temporary folder."""

import gc
import itertools
import os
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

import tensight as ts
from benchmarks.machine import core_count, native_device
from benchmarks.ops.libraries import tf32
from benchmarks.row import CannotRunError, Contest, Contestant, Device, Row, Target, require
from benchmarks.timing import device_wait, seconds_of_each

NAMES = (
    "ResNet-50", "MobileNetV3", "EfficientNet-B0", "ConvNeXt-T", "DINOv2-small", "DETR", "SegFormer-B0",
    "Depth-Anything-small", "U-Net", "YuNet",
)  # fmt: skip
_TOLERANCES = {"float32": 1e-4, "fast": 5e-2, "float16": 1e-1}  # seeded networks magnify rounding
_CALLS_TO_SETTLE = 30  # after which a size that recurs has its exact plan


def _exported(name: str) -> tuple[Path, tuple[int, int]]:
    """The model's file, and the size to time it at."""
    if name == "YuNet":
        if "TENSIGHT_TEST_DATA" not in os.environ:
            raise CannotRunError("TENSIGHT_TEST_DATA does not name the folder that has models/yunet.onnx")
        return Path(os.environ["TENSIGHT_TEST_DATA"], "models", "yunet.onnx"), (480, 640)
    from benchmarks.ops import model_set

    path = Path(tempfile.gettempdir(), f"tensight-benchmark-{name}.onnx")
    # An export of Depth-Anything keeps the size of its output.
    size = model_set.MODELS[name].size if name == "Depth-Anything-small" else (112, 224)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            model_set.export(model_set.build(name), path.with_suffix(".part"), size).rename(path)
    return path, model_set.MODELS[name].size


def _onnx_runtime(path: Path, x: np.ndarray) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = core_count()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return partial(session.run, None, {session.get_inputs()[0].name: x})


def _openvino(path: Path, x: np.ndarray) -> Callable[[], Any]:
    import openvino

    model = openvino.Core().read_model(path)
    model.reshape(list(x.shape))
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": core_count()}
    request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
    return lambda: request.infer(x).to_tuple()


def _pytorch(
    name: str, x: np.ndarray, mode: str, native: str, as_graph: bool = False, is_compiled: bool = False
) -> Callable[[], Any]:
    import torch

    from benchmarks.ops import model_set

    form = {"device": native, "dtype": torch.half if mode == "float16" else torch.float}
    model = model_set.build(name).to(**form, memory_format=torch.channels_last)
    images = torch.from_numpy(x).to(**form, memory_format=torch.channels_last)
    if is_compiled:
        torch._dynamo.config.recompile_limit = (
            256  # the models share code, and past the limit would run eagerly
        )
        model = torch.compile(model, dynamic=False)

    def run() -> Any:
        with tf32(mode == "fast"):
            return model(images)

    if not as_graph:
        return lambda: (run(), device_wait(native)())[0]
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run()
    return lambda keep=run: (graph.replay(), device_wait(native)(), result)[-1]


def _check(expected: np.ndarray, mode: str, outputs: Any) -> str:
    first = outputs[0] if isinstance(outputs, tuple | list) else outputs
    found = np.asarray(first[:1].cpu() if hasattr(first, "cpu") else first[:1], np.float64)
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    require(error <= _TOLERANCES[mode], f"relative error {error:.1e}")
    return f"relative error {error:.1e}"


def _contest(name: str, batch: int, mode: str, device: Device) -> Contest:
    (path, size), native = _exported(name), native_device(device)
    x = np.random.default_rng(0).standard_normal((batch, 3, *size), np.float32)
    check = partial(_check, _onnx_runtime(path, x[:1])()[0], mode)
    model = ts.onnx.load(path, device=str(device), dtype="float16" if mode == "float16" else None)
    images = ts.asarray(x, device=str(device))

    def ours() -> Any:
        with ts.precision("fast" if mode == "fast" else "exact"):
            return model(images)

    for _ in range(_CALLS_TO_SETTLE if device.kind != "cpu" else 0):
        ours()
    peers = {}
    if device.kind == "cpu":
        peers = {"ONNX Runtime": partial(_onnx_runtime, path, x), "OpenVINO": partial(_openvino, path, x)}
    elif native and name != "YuNet":
        peers = {"PyTorch": partial(_pytorch, name, x, mode, native)}
        if device.kind == "cuda":
            peers["PyTorch, CUDA graph"] = partial(_pytorch, name, x, mode, native, True)
            peers["PyTorch, compiled, CUDA graph"] = partial(_pytorch, name, x, mode, native, True, True)
    return Contest(
        Contestant(ours, check),
        {key: lambda make=make: Contestant(make(), check) for key, make in peers.items()},
    )


def _sizes(name: str, count: int) -> list[tuple[int, int]]:
    """Different heights and widths around the model's own, at multiples that it takes."""
    from benchmarks.ops import model_set

    step = {"DINOv2-small": 14, "Depth-Anything-small": 14, "U-Net": 16}.get(name, 1)
    sides = (range(side * 3 // 4 // step * step, side * 3 // 2, step) for side in model_set.MODELS[name].size)
    return random.Random(0).sample(list(itertools.product(*sides)), count)


def _new_sizes(name: str, device: Device) -> Contest:
    """The median over 60 sizes, after 40 others."""
    import torch

    from benchmarks.ops import model_set

    native, ours = native_device(device), ts.onnx.load(_exported(name)[0], device=str(device))
    images = [torch.randn(1, 3, *size, device=native) for size in _sizes(name, 100)]

    def contestant(model: Callable[[Any], Any]) -> Contestant:
        def median(part: slice) -> float:
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
            return statistics.median(
                seconds_of_each((partial(model, x) for x in images[part]), device_wait(native))
            )

        median(slice(40))
        return Contestant(partial(median, slice(40, None)))

    return Contest(contestant(ours), {"PyTorch": lambda: contestant(model_set.build(name).to(native))})


def _peak_memory(name: str, device: Device) -> Contest:
    """What each library's pool holds, weights included, after ten sizes. Neither gives memory back meanwhile."""
    import cupy
    import torch

    from benchmarks.ops import model_set

    def ours() -> int:
        gc.collect(), ts.empty_cache()
        before = cupy.get_default_memory_pool().total_bytes()
        model = ts.onnx.load(_exported(name)[0], device=str(device))
        for size in _sizes(name, 10):
            model(ts.zeros((1, 3, *size), "float32", device=str(device)))
        return cupy.get_default_memory_pool().total_bytes() - before

    def theirs() -> int:
        gc.collect(), torch.cuda.empty_cache()
        before, model = torch.cuda.memory_reserved(), model_set.build(name).cuda()
        for size in _sizes(name, 10):
            model(torch.zeros(1, 3, *size, device="cuda"))
        return torch.cuda.memory_reserved() - before

    return Contest(Contestant(ours), {"PyTorch": lambda: Contestant(theirs)})


def rows(device: Device) -> Iterator[Row]:
    """A row's `must` is that for the worst model of the set, and its `goal` that for the mean."""
    targets = {
        "cpu": {"float32": Target(0.9, 2)},
        "cuda": {"float32": Target(1.2, 3.5), "fast": Target(0.9, 2), "float16": Target(0.9, 2.5)},
        "webgpu": {} if device.software else {"float32": Target(0.5, 1)},
    }[device.kind]
    for mode, target in targets.items():
        for batch in {"cpu": (1,), "cuda": (1, 32), "webgpu": (32,)}[device.kind]:
            for name in NAMES:
                yield Row(
                    f"{name}, batch {batch}, {mode}",
                    partial(_contest, name, batch, mode, device),
                    target=target,
                )
    if device.kind == "cuda":
        for name in ("ResNet-50", "DINOv2-small", "DETR"):
            yield Row(
                f"{name}, a new size at every call", partial(_new_sizes, name, device), times_itself=True
            )
            memory = partial(_peak_memory, name, device)
            yield Row(f"{name}, memory after ten sizes", memory, target=Target(1, 2), unit="bytes")
