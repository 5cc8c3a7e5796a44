from functools import partial

import numpy as np
import pytest

import tensight as ts

torch = pytest.importorskip("torch")


def draw(*shape, dtype=torch.float64):
    return torch.from_numpy(np.random.default_rng(0).normal(size=shape)).to(dtype).requires_grad_()


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (partial(ts.max_pool2d, kernel_size=3, stride=2, padding="same"), (2, 2, 5, 6)),
        (partial(ts.max_pool2d, kernel_size=(4, 3), stride=(1, 2), padding=2, dilation=2), (1, 7, 8)),
        (partial(ts.max_pool3d, kernel_size=2, ceil_mode=True, layout="channels_last"), (3, 4, 3, 2)),
        (partial(ts.avg_pool2d, kernel_size=5, stride=1, padding=[(3, 0), 2]), (2, 5, 6)),
        (partial(ts.avg_pool2d, kernel_size=2, stride=3, padding=1, dilation=2, layout="channels_last"), (7, 6, 2)),
        (partial(ts.avg_pool3d, kernel_size=3, stride=2, padding=1, ceil_mode=True, count_include_pad=True),
         (1, 4, 4, 5)),
        (ts.global_avg_pool, (2, 2, 3, 4)),
        (partial(ts.global_avg_pool, dimensions=3, keepdims=True, layout="channels_last"), (2, 3, 2, 3)),
    ],
)  # fmt: skip
def test_gradcheck(function, shape):
    assert torch.autograd.gradcheck(function, draw(*shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("name", "size"), [("max_pool2d", 3), ("max_pool2d", 9), ("avg_pool2d", 3)])
def test_gradients_match_pytorch_s_on_every_device_even_with_ties(device, name, size, dtype):
    place = "cuda" if device == "cuda" else "cpu"
    x = draw(2, 3, 20, 37, dtype=dtype).detach().round().to(place).requires_grad_()
    exact = x.detach().double().requires_grad_()
    options = {"count_include_pad": False} if name == "avg_pool2d" else {}
    expected = getattr(torch.nn.functional, name)(exact, size, 2, 1, **options)
    weights = draw(*expected.shape, dtype=dtype).detach().to(place)
    expected.backward(weights.double())
    with ts.on(device):
        getattr(ts, name)(x, size, 2, 1).backward(weights)
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(x.grad.double(), exact.grad, rtol=tolerance, atol=tolerance)


def test_indices_come_with_the_values_and_have_no_gradient():
    x = torch.tensor([[[1.0, 5.0, 4.0, 2.0]]], requires_grad=True)
    values, indices = ts.max_pool2d(x, (1, 2), return_indices=True)
    values.sum().backward()
    assert indices.tolist() == [[[1, 2]]]
    assert not indices.requires_grad
    assert x.grad.tolist() == [[[0, 1, 1, 0]]]


def test_an_empty_batch_has_an_empty_gradient():
    x = draw(0, 2, 4, 4)
    ts.max_pool2d(x, 2).sum().backward()
    assert x.grad.shape == x.shape


def test_pytorch_s_channels_last_format_is_kept():
    x = draw(2, 3, 6, 5).detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    found, expected = ts.max_pool2d(x, 3, 2, 1), torch.nn.functional.max_pool2d(x, 3, 2, 1)
    assert found.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(found, expected)
    assert torch.equal(*(torch.autograd.grad(result.square().sum(), x)[0] for result in (found, expected)))


def test_a_call_that_recurs_still_notices_gradients_and_indices():
    x = draw(1, 4, 4)
    for _ in range(3):
        assert not ts.max_pool2d(x.detach(), 2).requires_grad
        assert len(ts.max_pool2d(x.detach(), [2, 2], return_indices=True)) == 2
    assert ts.max_pool2d(x, 2).requires_grad
