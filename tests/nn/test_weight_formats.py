"""A file of weights is read, or refused for its real cause."""

import json
import struct

import numpy as np
import pytest

from tensight.nn import load_weights

VALUES = np.float16([[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_file_is_read(tmp_path, save):
    save(tmp_path / "net.npz", **{"a.weight": VALUES})
    for source in (tmp_path / "net.npz", tmp_path):
        np.testing.assert_array_equal(load_weights(source)["a.weight"], np.float32(VALUES), strict=True)


def test_what_is_wrong_with_an_npz_file_is_named(tmp_path):
    path = tmp_path / "net.npz"
    for value, cause in ((np.array([{}]), "arrays alone"), (np.array(["text"]), "'a' of .* has dtype")):
        np.savez(path, a=value)
        with pytest.raises(ValueError, match=cause):
            load_weights(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"not a whole \.npz file"):
        load_weights(path)


def test_another_format_is_named(tmp_path):
    (tmp_path / "net.onnx").write_bytes(b"\x08\x07")
    for source in (tmp_path / "net.onnx", tmp_path):
        with pytest.raises(ValueError, match="ONNX files are not supported"):
            load_weights(source)
    with pytest.raises(FileNotFoundError, match="no weights at"):
        load_weights("models/typo.onnx")


@pytest.mark.parametrize("dtype", ["F8_E4M3", "F8_E5M2"])
def test_a_float8_tensor_is_named(tmp_path, dtype):
    header = json.dumps({"a": {"dtype": dtype, "shape": [4], "data_offsets": [0, 4]}}).encode()
    (tmp_path / "net.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4))
    with pytest.raises(ValueError, match=f"'a' of .* has dtype {dtype}, and float8"):
        load_weights(tmp_path)
