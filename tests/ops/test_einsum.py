import numpy as np
import pytest

import tensight as ts
from support.arrays import check, laid_out, need
from support.devices import required
from support.onnx_cases import onnx_cases
from support.products import ROUNDING
from tensight.backends import get_device


def generated(rng, sizes):
    """An equation with repeats, an ellipsis, size-1 broadcasts and perhaps no output; and its shapes."""
    size = {label: int(rng.choice(sizes)) for label in "abcDE"}
    batch, terms, shapes = rng.choice([2, 3], rng.integers(3)).tolist(), [], []
    for _ in range(rng.integers(1, 5)):
        labels = rng.choice(list(size), rng.integers(0, 4)).tolist()
        own = {label: 1 if rng.random() < 0.1 else size[label] for label in labels}
        shape, at = [own[label] for label in labels], int(rng.integers(len(labels) + 1))
        if batch and rng.random() < 0.5:
            labels.insert(at, "...")
            shape[at:at] = [1 if rng.random() < 0.2 else n for n in batch[rng.integers(len(batch)) :]]
        terms.append("".join(labels))
        shapes.append(shape)
    used = sorted(set("".join(terms)) - {"."})
    output = rng.permutation([*(label for label in used if rng.random() < 0.5), "..."])
    return ", ".join(terms) + (" -> " + "".join(output) if rng.random() < 0.7 else ""), shapes


@pytest.mark.parametrize("sizes", [(1, 2, 3, 4), (2, 5, 12, 17)], ids=["small", "large"])
def test_generated_equations_agree_with_numpy(device, sizes):
    rng = np.random.default_rng(len(str(sizes)))
    for _ in range(25 if get_device(device).software else 70):
        equation, shapes = generated(rng, sizes)
        # Small whole numbers, so that every order of adding is exact.
        hosts = [np.asarray(rng.integers(-2, 3, shape), np.float32) for shape in shapes]
        found = ts.einsum(equation, *(laid_out(rng, x, device) for x in hosts))
        check(found, np.einsum(equation, *hosts))


@pytest.mark.parametrize("dtype", ["f4", "f2", "f8"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("abcd,aebf->cedf", [(32, 30, 33, 32), (32, 31, 30, 40)]),
        ("abcd,ec->abed", [(3, 5, 24, 70), (40, 24)]),
        ("abcd,ce->abde", [(3, 5, 24, 70), (24, 40)]),
        ("bchw,bchw->bhw", [(2, 70, 12, 20)] * 2),
        ("bchw,oc->bohw", [(90, 11, 2, 2), (10, 11)]),
        ("bi,bj->bij", [(300, 4), (300, 5)]),
        ("bi,bj->bij", [(30, 22), (30, 33)]),
        ("bii->b", [(500, 16, 16)]),
        ("ij,jk,kl->li", [(70, 3), (3, 90), (90, 40)]),
    ],
)
def test_larger_contractions(device, equation, shapes, dtype):
    need(device, dtype)
    rng = np.random.default_rng(1)
    shapes = [
        tuple(size // 4 for size in shape) if get_device(device).software and "f" in equation else shape
        for shape in shapes
    ]
    hosts = [rng.normal(size=shape).astype(dtype) for shape in shapes]
    with ts.on(device):
        found = ts.einsum(equation, *hosts)
    exact = np.einsum(equation, *(x.astype(float) for x in hosts), optimize=True)
    assert (found.dtype, found.shape) == (np.dtype(dtype), exact.shape)
    assert np.linalg.norm(found - exact) <= ROUNDING[found.dtype] * np.linalg.norm(exact)


def test_an_axis_of_size_1_broadcasts(device):
    with ts.on(device):
        assert ts.einsum("i,i->", np.float32([1, 2, 3]), np.float32([2])) == 12


def test_traces_of_a_batch(device):
    x = np.random.default_rng(3).integers(-9, 9, (301, 13, 13)).astype("f4")
    check(ts.einsum("bii->b", ts.asarray(x, device=device)), np.einsum("bii->b", x))


def test_diagonals_and_transposes_are_views(device):
    x = ts.ones((4, 4, 3), "f4", device=device)
    assert ts.einsum("iij->ji", x).buffer is x.buffer


@pytest.mark.parametrize(
    ("equation", "shapes", "message"),
    [
        ("ii->", [(3, 1)], r"\(3, 1\)"),
        ("ij->k", [(2, 2)], "'k'"),
        ("ij->ii", [(2, 2)], "'i'"),
        ("ij,jk", [(2, 3), (4, 5)], r"\(2, 3\) and \(4, 5\)"),
        ("ij,jk", [(2, 3)], "2 operands, but 1"),
        ("i", [(2, 3)], "2 axes"),
        ("...i->i", [(2, 3)], "ellipsis"),
        ("i1", [(2, 3)], "letters"),
        ("...i...", [(2, 3)], "at most one"),
    ],
)
def test_bad_equations_are_named(equation, shapes, message):
    with pytest.raises(ValueError, match=f"einsum.*{message}"):
        ts.einsum(equation, *map(np.ones, shapes))


def test_onnx_s_cases(device):
    need(device, "f8")
    cases = onnx_cases("Einsum")
    assert len(cases) >= 5
    for case in cases:
        with ts.on(device):
            found = ts.einsum(case.attributes["equation"], *case.inputs)
        np.testing.assert_allclose(
            *(np.asarray(x, float) for x in (found, case.outputs[0])), rtol=ROUNDING[found.dtype] * 10
        )


@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_gradients(place):
    torch = pytest.importorskip("torch")
    required(place)
    rng = np.random.default_rng(2)

    def gradcheck(function, shapes):
        tensors = [torch.tensor(rng.normal(size=shape), device=place, requires_grad=True) for shape in shapes]
        assert torch.autograd.gradcheck(function, tensors, fast_mode=True)

    for _ in range(15):
        equation, shapes = generated(rng, (1, 2, 3))
        gradcheck(lambda *tensors: ts.einsum(equation, *tensors), shapes)  # noqa: B023 (called at once)
    for shapes in [((3,), (3,)), ((2, 1, 4, 3), (5, 3, 2)), ((3,), (2, 3, 4)), ((40, 30), (30, 20))]:
        gradcheck(ts.matmul, shapes)
