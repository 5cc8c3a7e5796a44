import numpy as np
import pytest

import tensight as ts
from support.arrays import check, laid_out, random_shape, values
from tensight.algorithms import compact

HOST = np.arange(5 * 6 * 7, dtype=np.float32).reshape(5, 6, 7)
ROWS, COLUMNS, MASK = np.int32([4, 0, -1, 2]), np.int32([[1], [-6], [3]]), HOST % 3 == 0


@pytest.mark.parametrize(
    "view",
    [
        lambda m, x: m.transpose(x, (2, 0, -2)),
        lambda m, x: m.reshape(x[1:4], (-1, 3, 2, 7)),
        lambda m, x: m.reshape(x[:, :, ::-2], (30, 2, 2, 1)),
        lambda m, x: m.squeeze(x[:1, :, None]),
        lambda m, x: m.expand_dims(x, (0, -1)),
        lambda m, x: m.broadcast_to(x[:, :1], (2, 5, 9, 7)),
        lambda m, x: x.T.mT[..., None, 1:, 2],
    ],
)
def test_views_share_memory(device, view):
    array = ts.asarray(HOST, device=device)
    assert view(ts, array).buffer is array.buffer
    check(view(ts, array), view(np, HOST))


def test_reshape_of_any_layout(device):
    rng = np.random.default_rng(0)
    for _ in range(20):
        host = values(rng, random_shape(rng, 500), "f4")
        shape = rng.permutation([*host.shape[2:], -1, 1]).tolist()
        check(laid_out(rng, host, device).reshape(shape), host.reshape(shape))


@pytest.mark.parametrize(
    "index",
    [
        lambda f: f(ROWS),
        lambda f: np.s_[:, f(COLUMNS), f(ROWS)],
        lambda f: np.s_[f(ROWS), ::-2, f(COLUMNS)],
        lambda f: np.s_[2, :, f(ROWS)],
        lambda f: np.s_[None, ..., f(ROWS), None],
        lambda f: np.s_[:, [0, 0, 5]],
        lambda f: f(ROWS[:0]),
        lambda f: f(MASK),
        lambda f: f(MASK & False),
        lambda f: np.s_[1:, f(MASK[0])],
        lambda f: np.s_[..., f(MASK[0, 0])],
    ],
)
def test_integer_arrays_and_masks_read_as_in_numpy(device, index):
    array = laid_out(np.random.default_rng(1), HOST, device)
    for place in (np.asarray, lambda x: ts.asarray(x, device=device)):
        check(array[index(place)], HOST[index(np.asarray)])


def test_take_in_each_mode(every_path):
    rng = np.random.default_rng(2)
    host, wild = values(rng, (300, 64), "f2"), rng.integers(-500, 500, (7, 9), np.int32)
    array = ts.asarray(host, device=every_path)
    for indices in (wild, ts.asarray(wild, device=every_path)):
        for mode in ("clip", "wrap"):
            check(ts.take(array, indices, 0, mode=mode), np.take(host, wild, 0, mode=mode))
        check(array.take(indices), host.take(wild))
        check(ts.take(array, indices[:, 0], 1, mode="wrap"), np.take(host, wild[:, 0], 1, mode="wrap"))
        with pytest.raises(IndexError, match=r"out of bounds for axis 1 of shape \(300, 64\)"):
            ts.take(array, indices, 1)


@pytest.mark.parametrize(("dtype", "share"), [("f2", 0.5), ("f4", 0.01), ("?", 1)])
def test_a_long_mask(every_path, dtype, share, monkeypatch):
    if share < 0.5:  # as on CUDA
        monkeypatch.setattr(compact, "_UNROLL", dict.fromkeys(compact._UNROLL, compact._UNROLL["cuda"]))
    rng = np.random.default_rng(4)
    host, mask = values(rng, (131, 257), dtype), rng.random((131, 257)) < share
    found = laid_out(rng, host, every_path)[laid_out(rng, mask, every_path)]
    check(found, host[mask])
    assert found.buffer.nbytes <= 4 * found.nbytes


@pytest.mark.parametrize("kind", [list, np.int64, np.uint32, ts.asarray])
def test_a_repeated_take_still_checks_its_indices(kind):
    host = ts.asarray(HOST) if kind is ts.asarray else HOST
    for _ in range(3):
        check(ts.take(host, kind([4, 0]), 0), HOST[[4, 0]])
    for _ in range(3):
        with pytest.raises(IndexError, match="index 5 is out of bounds"):
            ts.take(host, kind([5, 0]), 0)


def test_one_index_out_of_bounds_among_many_is_found(device, monkeypatch):
    monkeypatch.setattr(compact, "_UNROLL", dict.fromkeys(compact._UNROLL, compact._UNROLL["cuda"]))
    array, indices = ts.asarray(HOST, device=device), np.full(9001, -5, np.int32)
    check(array[ts.asarray(indices, device=device), 0], HOST[indices, 0])
    for place, stray in ((0, 5), (-1, -6)):
        wrong = indices.copy()
        wrong[place] = stray
        with pytest.raises(IndexError, match=f"index {stray} is out of bounds for axis 0"):
            array[ts.asarray(wrong, device=device), 0]


@pytest.mark.parametrize("index", [1.5, [0.5], (ROWS, ROWS[:3]), MASK[0], (ROWS, 0, 0, 0), [5]])
def test_bad_indices_are_index_errors(index):
    with pytest.raises(IndexError):
        ts.asarray(HOST)[index]


@pytest.mark.sweep("cpu-")
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_assignment_writes_its_view_and_nothing_else(every_path, dtype):
    host = values(np.random.default_rng(3), (70, 90), dtype)
    array = ts.asarray(host.copy(), device=every_path)
    for x in (host, array):
        x[3:60, 1:88] = x[2:59, 2:89]  # overlapping
        x[::2, -1] = 7
        x[5] = np.arange(90)
        x[:, :70] = x[:, :70].T
        x[x > 100] = 1
        x[None, 9, :3] = [[1, 2, 3]]
    check(array, host)


def test_assignment_that_cannot_be_done_is_refused():
    array, frozen = ts.zeros((2, 3)), np.zeros(3)
    frozen.flags.writeable = False
    for target in (ts.asarray(frozen), ts.broadcast_to(array[0], (2, 3))):
        with pytest.raises(ValueError, match="read-only"):
            target[0] = 1
    with pytest.raises(ValueError, match=r"\(2,\) does not broadcast to \(3,\)"):
        array[0] = [1, 2]
    with pytest.raises(IndexError, match="out of bounds"):
        array[[0, 2]] = 1


def test_concatenate_and_stack(device):
    parts = [HOST.astype("u1"), HOST[::-1], HOST.astype("f2")]
    arrays = [ts.asarray(part, device=device) for part in parts]
    for axis in (0, 1, -1):
        check(ts.concatenate(arrays, axis), np.concatenate(parts, axis))
        check(ts.stack(arrays, axis), np.stack(parts, axis))
    with pytest.raises(ValueError, match=r"concatenate: shapes \(5, 6, 7\), \(6, 7\)"):
        ts.concatenate([arrays[0], arrays[0][0]])


@pytest.mark.sweep("cpu-")
@pytest.mark.parametrize(("count", "dtype"), [(2, "u1"), (3, "f4"), (10, "f2")])
def test_many_arrays_of_one_shape_are_joined(every_path, count, dtype):
    rng = np.random.default_rng(count)
    for shape, order in [((36, 64), (0, 1)), ((47, 53), (1, 0))]:
        parts = values(rng, (count, *shape), dtype)
        arrays = [ts.asarray(part, device=every_path).transpose(order) for part in parts]
        parts = [part.transpose(order) for part in parts]
        check(ts.stack(arrays, 2), np.stack(parts, 2))
        check(ts.concatenate([*arrays, arrays[0][:, :1]], 1), np.concatenate([*parts, parts[0][:, :1]], 1))


@pytest.mark.sweep("webgpu", keep=lambda mode: mode in ("constant", "reflect"))
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad(device, mode):
    options = {"constant_values": 9} if mode == "constant" else {}
    for host, widths in [
        (HOST, 2),
        (HOST, ((4, 0), (0, 0), (6, 3))),
        (np.arange(3 * 40 * 55).reshape(3, 40, 55).astype("u1"), ((0, 0), (1, 2), (5, 3))),
        (np.arange(3 * 40 * 55).reshape(40, 55, 3).astype("f2"), ((2, 2), (20, 1), (0, 0))),
        (HOST[:3, 0], ((0, 11), (17, 3))),
        (HOST[0, :1, :2], (4, 5)),
        (HOST[0, 0, :3], (8, 1)),
    ]:
        check(
            ts.pad(ts.asarray(host, device=device), widths, mode, **options),
            np.pad(host, widths, mode, **options),
        )


def test_new_arrays(every_path):
    with ts.on(every_path):
        check(ts.zeros((2, 3)), np.zeros((2, 3)))
        check(ts.ones(5, "i1"), np.ones(5, "i1"))
        check(ts.full((3, 1001), -2.5, "f2"), np.full((3, 1001), -2.5, "f2"))
        check(ts.arange(5003), np.arange(5003))
        check(ts.arange(10, -7, -3, "i2"), np.arange(10, -7, -3, "i2"))
        check(ts.arange(0.5, 3, 0.25), np.arange(0.5, 3, 0.25))
        check(ts.arange(3, 3), np.arange(3, 3))
        for k in (0, 2, -1, 9):
            check(ts.eye(4, 5, k, "f4"), np.eye(4, 5, k, "f4"))
        assert ts.eye(2).device == ts.ones_like(ts.eye(2)).device == every_path


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ts.reshape(x, (4, -1)),
        lambda x: ts.reshape(x, (-1, -1)),
        lambda x: ts.transpose(x, (0, 1)),
        lambda x: ts.squeeze(x, 0),
        lambda x: ts.broadcast_to(x, (6, 7)),
        lambda x: ts.pad(x, -1),
        lambda x: ts.pad(x, 1.5),
    ],
)
def test_bad_shapes_are_named(call):
    with pytest.raises(ValueError, match=r"\(5, 6, 7\)"):
        call(HOST)
