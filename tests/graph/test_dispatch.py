"""A call takes a short way, which must give what the long one does."""

import numpy as np
import pytest

import tensight as ts
from support.arrays import check
from support.counting import Counts, counting
from support.devices import required
from support.dtypes import bf16
from tensight.array.interop import kinds
from tensight.array.recording import recording
from tensight.graph import operation


def test_arguments_that_differ_only_a_little_are_told_apart(device):
    host = np.arange(24, dtype=np.int16).reshape(4, 6)
    x = ts.asarray(host, device=device)
    calls = [
        lambda m, x: m.add(x, 1),
        lambda m, x: m.add(x, True),
        lambda m, x: m.add(x, np.float32(1)),
        lambda m, x: m.subtract(1, x),
        lambda m, x: m.subtract(x, 1),
        lambda m, x: m.add(x[:2], 1),
        lambda m, x: m.add(x[2:], 1),
        lambda m, x: m.add(x[:, 1:4], x[:, 2:5]),
        lambda m, x: m.add(x[:, 2:5], x[:, 1:4]),
        lambda m, x: m.add(x[:, :2], [1, 2]),
        lambda m, x: m.add(x[:, :2], [1, 3]),
        lambda m, x: m.add(x[:, :2], (True, False)),
        lambda m, x: m.sum(x, dtype=np.int32),
        lambda m, x: m.sum(x, dtype=np.dtype("f4")),
        lambda m, x: m.max(x, 1),
        lambda m, x: m.max(x, keepdims=True),
        lambda m, x: m.max(x, axis=1),
        lambda m, x: m.einsum("ij,kj->ki", x, x[:3]),
        lambda m, x: m.einsum("ij->ji", x),
    ]
    for _ in range(4):
        for call in calls:
            check(call(ts, x), call(np, host))
            check(call(ts, host), call(np, host))
        x, host = x + x, host + host


@pytest.mark.parametrize("rows", [5, 5000])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_repeated_results_are_fresh_and_of_the_caller_s_kind(library, rows):
    given = pytest.importorskip(library).asarray
    points = np.arange(rows * 2, dtype=np.float32).reshape(rows, 2)
    found = [ts.nearest(given(points + shift), given(points[:3]), 2) for shift in range(5)]
    for shift, each in enumerate(found):
        assert type(each) is ts.Nearest
        assert {type(part) for part in each} == {type(given(points))}
        expected = np.sort(np.linalg.norm((points + shift)[:, None] - points[:3], axis=2))[:, :2]
        np.testing.assert_allclose(each.distances, expected, rtol=1e-6)


def test_misaligned_and_swapped_host_arrays_are_still_read_right():
    for n in range(4):
        values = np.float32([n, 1, 2])
        for given in (np.frombuffer(b"\0" + values.tobytes(), np.float32, offset=1), values.astype(">f4")):
            check(ts.negative(given), -values)


def test_a_tensor_that_starts_to_require_a_gradient_is_noticed():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(3)
    assert [ts.sum(tensor).item() for _ in range(3)] == [3] * 3
    assert ts.sum(tensor.requires_grad_()).requires_grad


@pytest.mark.parametrize("count", [1, 16, 17, 64, 65])
def test_lists_of_any_length_are_read_item_by_item(device, count):
    for shift in range(3):
        rows = np.arange(count * 3, dtype=np.int32).reshape(count, 3) + shift
        parts = [ts.asarray(row, device=device) for row in rows]
        check(ts.stack(parts), rows)
        check(ts.concatenate([*parts[:-1], parts[-1][:2]]), rows.ravel()[:-1])
        assert ts.add(parts[0][:1], rows[:, 0].tolist()).tolist() == (rows[:, 0] + shift).tolist()


def test_an_operation_outlives_more_signatures_than_it_remembers():
    total = ts.compile(lambda *parts: sum(parts))
    for count in [*range(1, 21)] * 2:
        check(total(*[np.float32([count])] * count), np.float32([count**2]))


def test_an_option_s_name_is_never_taken_for_code():
    name = "x}) or 1 / 0 #'\n{"
    doubled = ts.compile(lambda **options: options[name] * 2)
    for n in range(3):
        check(doubled(**{name: np.float32([n])}), np.float32([2 * n]))


@pytest.mark.parametrize("library", ["numpy", "torch", "torch cuda", "cupy cuda"])
def test_views_and_turned_results_follow_each_call_s_array(library):
    name, _, place = library.partition(" ")
    required(place or "cpu")
    module, options = pytest.importorskip(name), {"device": place} if library == "torch cuda" else {}
    host = np.arange(5 * 8 * 4, dtype=np.float32).reshape(5, 8, 4)
    whole = module.asarray(host.copy(), **options)
    for n in range(5):
        x, turned = whole[n, 1:], ts.transpose(whole[n, 1:])
        assert type(turned) is type(ts.negative(turned)) is type(ts.expand_dims(x, 0)) is type(x)
        assert ts.negative(turned).tolist() == (-host[n, 1:].T).tolist()
        assert ts.ascontiguousarray(x).tolist() == host[n, 1:].tolist()
        turned[2, 3] = -1
        assert whole[n, 4, 2] == -1


def test_options_may_be_arrays_too():
    host = np.arange(6, dtype=np.float32).reshape(2, 3)
    for n in (1, 2, 3, 1):
        check(ts.pad(host, np.array([n, 1])), np.pad(host, (n, 1)))
        check(ts.reshape(host, np.array([n, -1])), host.reshape(n, -1))
        check(ts.full_like(host, np.array(n)), np.full_like(host, n))


@pytest.mark.parametrize("dtype", [np.float32, bf16])
@pytest.mark.parametrize("step", [1, 2])
def test_a_view_of_a_read_only_array_is_read_only(dtype, step):
    for n in range(3):
        host = np.arange(n, n + 24).astype(dtype).reshape(4, 6)[:, ::step]
        host.flags.writeable = False
        check(turned := ts.transpose(host), host.T)
        assert np.shares_memory(turned, host)
        assert not turned.flags.writeable


@pytest.mark.parametrize("kind", ["numpy", "ours"])
def test_a_repeated_call_goes_straight_to_its_launches(device, kind):
    bodies = []

    @operation
    def shifted_sum(x, axis):
        bodies.append(x.shape)
        return ts.sum(ts.add(x, 1), axis)

    host = np.ones((7, 3), np.float32)
    x = host if kind == "numpy" else ts.asarray(host, device=device)
    with counting() as counts:
        assert [shifted_sum(x, 1).tolist() for _ in range(4)] == [[6] * 7] * 4
    assert (bodies, counts) == ([(7, 3)], Counts(plans=1, runs=4, launches=8))


def test_a_fault_while_recording_is_raised_and_not_worked_around():
    @operation
    def faulty(x):
        if recording.get() is not None:
            raise ZeroDivisionError
        return x

    with pytest.raises(ZeroDivisionError):
        faulty(np.ones(1))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ts.add(x, 1.5),
        lambda x: ts.sum(x, axis=1),
        lambda x: ts.softmax(x),
        lambda x: ts.matmul(x, x.T),
        lambda x: ts.einsum("ij,kj->ik", x, x),
        lambda x: ts.conv2d(x, x[:3, :3]),
        lambda x: ts.max_pool2d(x[None], 2),
        lambda x: ts.attention(x, x, x),
        lambda x: ts.top_k(x, 2),
        lambda x: ts.concatenate([x, x]),
        lambda x: ts.nearest(x, x),
        lambda x: ts.linalg.det(x[:3, :3]),
    ],
)
def test_a_repeated_operation_wraps_no_array_and_plans_nothing(call, monkeypatch):
    x = np.random.default_rng(0).random((12, 8), np.float32)
    call(x)
    monkeypatch.setattr(kinds, "from_host", None)
    with counting() as counts:
        call(x + 1)
    assert counts.plans == 0
