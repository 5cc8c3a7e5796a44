"""PyTorch's files, read without it."""

import io
import pickle
import zipfile

import numpy as np
import pytest

from tensight.nn import load_weights

VALUES = np.arange(6, dtype="<f4")


def state_dict(offset=0, shape=(2, 3), strides=(3, 1)):
    """The pickle of one tensor, "a", as PyTorch writes it."""

    def literal(value):
        return pickle.dumps(value, 2)[2:-1]

    storage = (
        b"("
        + literal("storage")
        + b"ctorch\nFloatStorage\n"
        + b"".join(map(literal, ("0", "cpu", 6)))
        + b"tQ"
    )
    arguments = b"(" + storage + b"".join(map(literal, (offset, shape, strides, False))) + b"t"
    return (
        b"\x80\x02ccollections\nOrderedDict\n)R"
        + literal("a")
        + b"ctorch._utils\n_rebuild_tensor_v2\n"
        + arguments
        + b"Rs."
    )


def archived(pickled):
    with zipfile.ZipFile(contents := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("net/data.pkl"), pickled)
        archive.writestr(zipfile.ZipInfo("net/data/0"), VALUES.tobytes())
    return contents.getvalue()


def in_old_format(pickled):
    header = b"".join(pickle.dumps(part, 2) for part in (0x1950A86A20F9469CFC6C, 1001, {}))
    return header + pickled + pickle.dumps(["0"], 2) + (6).to_bytes(8, "little") + VALUES.tobytes()


@pytest.fixture
def read(tmp_path):
    def read(contents):
        (tmp_path / "net.pth").write_bytes(contents)
        weights = load_weights(tmp_path / "net.pth")
        return {name: weights[name].tolist() for name in weights}

    return read


@pytest.mark.parametrize("container", [archived, in_old_format])
def test_a_strided_view_is_read(read, container):
    assert read(container(state_dict(1, (2, 2), (1, 3)))) == {"a": [[1, 4], [2, 5]]}


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("is_archive", [True, False])
def test_every_dtype_and_view_is_what_pytorch_saved(read, torch, is_archive, protocol):
    names = "bool uint8 int8 int16 int32 int64 bfloat16 float16 float32 float64"
    grid = torch.arange(12.0).reshape(3, 4)
    tensors = torch.nn.BatchNorm1d(2).state_dict() | {
        name: grid.to(getattr(torch, name)) for name in names.split()
    }
    tensors |= {"view": grid.T[1:, ::2], "empty": grid[:0], "repeated": grid[0].expand(5, 4)}
    extras = {
        "step": 3,
        "rate": 0.1,
        "sizes": [grid.shape],
        "tags": {"a"},
        "kind": (grid.dtype, grid.device, b"x"),
    }
    torch.save(
        {"model": tensors, **extras},
        file := io.BytesIO(),
        pickle_protocol=protocol,
        _use_new_zipfile_serialization=is_archive,
    )
    assert read(file.getvalue()) == {name: value.float().tolist() for name, value in tensors.items()}


@pytest.mark.parametrize(
    ("pickled", "message"),
    [
        (pickle.dumps({"a": print}, 2), "refers to '__builtin__.print'"),
        (pickle.dumps({"a": print}, 4), "refers to 'builtins.print'"),
        (pickle.dumps({(1, 2): 3}, 2), "a tuple as a key"),
        (b"(icollections\nOrderedDict\n.", "uses INST"),
        (state_dict(offset=1), "larger than its storage"),
        (state_dict(strides=(3, -1)), "no valid shape"),
        (state_dict(shape=(2**20, 2**20), strides=(0, 0)), "larger than its storage"),
        (pickle.dumps([1, 2], 2), "no tensors by name"),
    ],
    ids=range(8),
)
def test_anything_but_tensors_in_containers_is_refused(read, pickled, message):
    with pytest.raises(ValueError, match=message):
        read(archived(pickled))


def mutated(rng, contents):
    contents = bytearray(contents)
    for _ in range(rng.integers(1, 4)):
        at, source = rng.integers(len(contents) + 1, size=2)
        removed, added = rng.choice([0, 1, 1, 1, 9], 2)
        contents[at : at + removed] = (
            rng.bytes(added) if rng.random() < 0.5 else contents[source : source + added]
        )
    return bytes(contents)


@pytest.mark.filterwarnings("ignore:invalid .*escape sequence")
def test_a_damaged_file_is_read_or_raises_value_error(read):
    rng, refusals = np.random.default_rng(0), []
    for _ in range(150):
        whole = archived(state_dict()), in_old_format(state_dict())
        for contents in (archived(mutated(rng, state_dict())), *(mutated(rng, each) for each in whole)):
            try:
                read(contents)
            except ValueError as error:
                refusals.append(str(error))
    assert len(refusals) > 300
    assert all("net.pth" in message for message in refusals)
