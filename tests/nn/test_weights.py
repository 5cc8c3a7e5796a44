"""Weights load the same from every kind of source, and what is wrong with one is named."""

import os

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tensight.nn import load_weights

VALUES = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.fixture
def file(tmp_path):
    save_file({"a.weight": VALUES}, path := tmp_path / "my nét.safetensors")
    return path


def test_from_a_file_or_its_folder(file):
    for source in (file, str(file), file.parent):
        weights = load_weights(source)
        assert list(weights) == ["a.weight"]
        assert np.array_equal(weights.tensor("a.weight", (None, 3)), VALUES)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_shards_in_any_precision_give_float32(tmp_path, dtype):
    for number, name in enumerate("ab", 1):
        save_file({name: VALUES.astype(dtype)}, tmp_path / f"model-0000{number}-of-00002.safetensors")
    weights = load_weights(tmp_path)
    assert weights["a"].dtype == np.float32
    assert np.array_equal(weights["b"], VALUES)


def test_from_pytorch_s_files_and_checkpoints(tmp_path):
    torch = pytest.importorskip("torch")
    tensors = {"a": torch.nn.Parameter(torch.from_numpy(VALUES).bfloat16())}
    for saved in (tensors, {"state_dict": tensors, "epoch": 3}):
        torch.save(saved, tmp_path / "net.pth")
        assert np.array_equal(load_weights(tmp_path / "net.pth")["a"], VALUES)


def test_code_in_a_pytorch_file_is_not_run(tmp_path):
    class Program:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    pytest.importorskip("torch").save({"a": Program()}, tmp_path / "net.pth")
    with pytest.raises(ValueError, match="tensors alone"):
        load_weights(tmp_path / "net.pth")
    assert not (tmp_path / "ran").exists()


def test_a_missing_or_misshapen_tensor_is_named(file):
    with pytest.raises(ValueError, match=r"no tensor 'b\.weight'"):
        load_weights(file)["b.weight"]
    with pytest.raises(ValueError, match=r"'a\.weight' of .* has shape \(2, 3\), not \(any, 4\)"):
        load_weights(file).tensor("a.weight", (None, 4))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_however_it_was_saved(file, encoding):
    (file.parent / "config.json").write_text('{\r\n"name": "é"}\r\n', encoding)
    assert load_weights(file).config() == {"name": "é"}


def test_bad_sources_are_named(file):
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        load_weights(file).config()
    with pytest.raises(FileNotFoundError, match=r"no weights at models/typo\.safetensors"):
        load_weights("models/typo.safetensors")
    (cut := file.with_name("cut.safetensors")).write_bytes(file.read_bytes()[:-4])
    with pytest.raises(ValueError, match=r"cut\.safetensors is not a whole"):
        load_weights(cut)
    with pytest.raises(ValueError, match="several models"):
        load_weights(file.parent)
