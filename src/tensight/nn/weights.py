"""Reading a model's tensors from a file, a folder or the Hugging Face hub."""

import hashlib
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensight.kernel import bfloat16

WeightsSource: TypeAlias = str | os.PathLike[str]

_PICKLES = (".pth", ".pt", ".bin")
_OTHER_FORMATS = {
    ".gguf": "GGUF",
    ".h5": "HDF5",
    ".keras": "Keras",
    ".msgpack": "Flax",
    ".npy": "unnamed NumPy array",
    ".onnx": "ONNX",
    ".pb": "TensorFlow",
    ".tflite": "TensorFlow Lite",
}
_SUPPORTED_DTYPES = re.compile(r"BOOL|[IU](8|16|32|64)|B?F16|F32|F64")
"""The dtypes that can be read, as safetensors names them."""
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Weights:
    """A model's tensors by name. Get one from `load_weights`."""

    def __init__(self, source: WeightsSource, folder: Path, tensors: dict[str, NDArray[Any]]) -> None:
        self._source, self._folder, self._tensors = os.fspath(source), folder, tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        return self.tensor(name)

    def tensor(self, name: str, shape: Sequence[int | None] | None = None) -> NDArray[np.float32]:
        """A tensor as float32. It must have `shape`, in which None stands for any length."""
        if name not in self._tensors:
            some = ", ".join(sorted(self._tensors)[:3])
            raise ValueError(
                f"{self._source} has no tensor {name!r}; its {len(self._tensors)} tensors begin with {some}"
            )
        found = self._tensors[name]
        if shape is not None and not (
            found.ndim == len(shape) and all(n in (None, m) for n, m in zip(shape, found.shape, strict=True))
        ):
            wanted = str(tuple(shape)).replace("None", "any")
            raise ValueError(f"tensor {name!r} of {self._source} has shape {found.shape}, not {wanted}")
        return found.astype(np.float32, copy=False)

    def digest(self) -> str:
        """SHA-256 of the names and the float32 values, which is the same whatever the file's place and format."""
        digest = hashlib.sha256()
        for name in sorted(self):
            digest.update(name.encode() + self[name].tobytes())
        return digest.hexdigest()

    def config(self, name: str = "config.json") -> dict[str, Any]:
        """A JSON file that lies beside the tensors."""
        path = self._folder / name
        if not path.is_file():
            raise FileNotFoundError(f"{self._source} has no {name}")
        try:
            return dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a JSON object: {error}") from None


def _read_safetensors(path: Path) -> dict[str, NDArray[Any]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="np") as file:
            names = file.keys()
            for name in names:
                # Quantised values mean nothing without their scales, which each exporter stores in its own way.
                if not _SUPPORTED_DTYPES.fullmatch(dtype := file.get_slice(name).get_dtype()):
                    raise ValueError(
                        f"tensor {name!r} of {path} has dtype {dtype}, and float8, narrower floats and complex "
                        "numbers are not supported; save the model in float16, bfloat16 or float32"
                    )
                if dtype == "BF16":
                    bfloat16()  # teaches NumPy the name, by an import that is too slow for every file
            return {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None


def _read_npz(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            tensors = {name: np.asarray(value) for name, value in archive.items()}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole .npz file of arrays alone: {error}") from None
    for name, tensor in tensors.items():
        if tensor.dtype.kind not in "biuf":
            raise ValueError(
                f"tensor {name!r} of {path} has dtype {tensor.dtype}, which is not of real numbers"
            )
    return tensors


def _read_pickle(path: Path) -> dict[str, NDArray[Any]]:
    from tensight.nn.torch_file import read_torch_file

    return read_torch_file(path)


def _read(path: Path) -> dict[str, NDArray[Any]]:
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise ValueError(
            f"{path}: {_OTHER_FORMATS[suffix]} files are not supported; "
            "save the tensors by name in a safetensors, .npz or PyTorch file"
        )
    if suffix in _PICKLES:
        return _read_pickle(path)
    return _read_npz(path) if suffix == ".npz" else _read_safetensors(path)


def files_in(folder: Path, source: WeightsSource) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if shards := sorted(folder.glob("model-*-of-*.safetensors")):
        return shards
    # Unsupported formats are tried last, so that `_read` can name the format in its error.
    for suffixes in ((".safetensors",), _PICKLES, (".npz",), _OTHER_FORMATS):
        if files := sorted(path for path in folder.iterdir() if path.suffix.lower() in suffixes):
            break
    if not files:
        raise FileNotFoundError(f"{source} holds no safetensors file")
    if len(files) > 1 and suffixes is not _OTHER_FORMATS:
        raise ValueError(f"{source} holds several models; name one of {', '.join(p.name for p in files)}")
    return files


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["model*.safetensors", "*config.json"]))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{name} is not a file or a folder, and the Hugging Face hub did not give it: {error}"
        ) from error


def load_weights(source: WeightsSource) -> Weights:
    """Read a model's tensors. No code in a file is run.

    Args:
        source: A safetensors or .npz file; a PyTorch file (.pth, .pt or .bin); a folder that holds one model;
            or a name on the Hugging Face hub, such as "timm/resnet18.a1_in1k".

    Returns:
        `Weights`, which gives each tensor by its name as a float32 NumPy array.

    >>> np.savez("model.npz", bias=[1, 2])
    >>> ts.nn.load_weights("model.npz")["bias"]
    array([1., 2.], dtype=float32)
    """
    path = Path(source).expanduser()
    if not path.exists():
        is_file_name = path.suffix.lower() in (".safetensors", ".npz", *_PICKLES, *_OTHER_FORMATS)
        if is_file_name or not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
            raise FileNotFoundError(f"there are no weights at {source}")
        path = _download(source)
    tensors: dict[str, NDArray[Any]] = {}
    for file in files_in(path, source) if path.is_dir() else [path]:
        tensors |= _read(file)
    return Weights(source, path if path.is_dir() else path.parent, tensors)
