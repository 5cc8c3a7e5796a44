"""Inside PyTorch a gradient is right or the call raises, and its transforms and compiler work."""

import numpy as np
import pytest

import tensight as ts

torch = pytest.importorskip("torch")
functional, forward_ad = torch.nn.functional, torch.autograd.forward_ad
close = torch.testing.assert_close


@pytest.fixture
def place(device):
    if device == "webgpu":
        pytest.skip("PyTorch has no WebGPU tensors")
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    return device


def parameter(*shape, device="cpu", scale=1.0):
    return (torch.randn(shape, device=device) * scale).requires_grad_()


def _cnn(ours, x, w1, b1, w2, w3, dense):
    if ours:
        y = ts.max_pool2d(ts.conv2d(x, w1, b1, padding=1, activation="relu"), 2)
        y = ts.conv_transpose2d(ts.silu(ts.conv2d(y, w2, stride=2, padding=1)), w3, stride=2)
        return ts.matmul(ts.global_avg_pool(ts.resize(y, 5)), dense)
    y = functional.max_pool2d(functional.conv2d(x, w1, b1, padding=1).relu(), 2)
    y = functional.conv_transpose2d(
        functional.silu(functional.conv2d(y, w2, stride=2, padding=1)), w3, stride=2
    )
    return functional.interpolate(y, 5, mode="bilinear").mean((2, 3)) @ dense


def _block(ours, x, gain, qkv, up, bias, down):
    if ours:
        x = x + ts.multi_head_attention(
            *ts.split(ts.matmul(ts.layer_norm(x, gain), qkv), 3, -1), 2, causal=True
        )
        return ts.mean(ts.matmul(ts.matmul(x, up, bias=bias, activation="gelu"), down, residual=x), 1)
    parts = (functional.layer_norm(x, (8,), gain) @ qkv).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
    x = x + functional.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2)
    return (functional.gelu(x @ up + bias) @ down + x).mean(1)


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (_cnn, [(6, 3, 12, 12), (8, 3, 3, 3), (8,), (8, 8, 3, 3), (8, 8, 2, 2), (8, 8)]),
        (_block, [(6, 7, 8), (8,), (8, 24), (8, 16), (16,), (16, 8)]),
    ],
)
def test_a_model_trains_to_pytorch_s_losses(place, model, shapes):
    def losses(ours):
        torch.manual_seed(0)
        x, *weights = (parameter(*shape, device=place, scale=0.3) for shape in shapes)
        optimiser, found = torch.optim.SGD(weights, 0.2), []
        for _ in range(20):
            optimiser.zero_grad()
            found.append(
                functional.cross_entropy(model(ours, 3 * x.detach(), *weights), torch.arange(6, device=place))
            )
            found[-1].backward()
            optimiser.step()
        return torch.stack(found)

    close(found := losses(True), losses(False), rtol=1e-3, atol=1e-5)
    assert found[-1] < 0.9 * found[0]


def test_a_hessian():
    close(torch.autograd.functional.hessian(lambda v: ts.matmul(v, v), torch.ones(2)), 2 * torch.eye(2))


def test_a_compiled_function_gives_the_parameters_that_it_holds_their_gradients(place):
    layer, x = torch.nn.Linear(3, 2, device=place), torch.randn(4, 3, device=place)
    function = ts.compile(lambda x: ts.tanh(ts.matmul(x, layer.weight.T) + layer.bias))
    for needs, frozen in ((False, False), (True, True), (False, False)):
        layer.bias.requires_grad_(not frozen)
        wanted = [each for each in (*layer.parameters(), x.requires_grad_(needs)) if each.requires_grad]
        close(*(torch.autograd.grad(y.sum(), wanted) for y in (function(x), layer(x).tanh())))
        with torch.no_grad():
            close(function(x), layer(x).tanh())
            layer.weight *= 2
    layer.weight = torch.nn.Parameter(layer.weight * 3)
    close(*(torch.autograd.grad(y.sum(), layer.weight) for y in (function(x), layer(x).tanh())))
    with pytest.raises(RuntimeError, match="computed from a parameter"):
        ts.compile(lambda x: ts.matmul(x, layer.weight.T * 2))(x)


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Linear(2, 1, bias=False)])
        torch.nn.init.constant_(self.layers[0].weight, 2)

    @ts.compile
    def forward(self, x):
        return x * self.layers[0].weight[0] * (3 if self.training else 1)


def test_the_backward_pass_is_of_the_function_as_it_was():
    x, model, scale = parameter(2), Scaled(), 0
    scaled, noisy = ts.compile(lambda x: x * scale), ts.compile(lambda x: x * torch.rand(2))
    total = model(x)
    for scale in (1.0, 2.0):  # noqa: B007 (the function reads it)
        total = total + scaled(x)
    model.eval()
    assert torch.autograd.grad(total.sum(), x)[0].tolist() == [9, 9]
    close(torch.autograd.grad((y := noisy(x)).sum(), x)[0], y / x)


def test_only_the_parameters_in_use_get_gradients():
    x, first, second, other = torch.ones(2), Scaled(), Scaled(), parameter(1, 2)
    first(x), second(x).sum().backward()
    assert first.layers[0].weight.grad is None
    replaced = lambda weight: torch.func.functional_call(first, {"layers.0.weight": weight}, (x,)).sum()  # noqa: E731
    replaced(other).backward()
    assert other.grad.tolist() == torch.func.grad(replaced)(other).tolist() == [[3, 3]]
    assert first.layers[0].weight.grad is None


def test_a_parameter_that_is_unfrozen_gets_its_gradient():
    weight, x = torch.eye(2), parameter(2)
    function = ts.compile(lambda x: x @ weight.T)
    function(x)
    weight.requires_grad_()
    close(torch.autograd.grad(function(x).sum(), weight)[0], x.expand(2, 2))


def test_a_call_without_gradients_does_not_hide_what_pytorch_computed():
    weight = parameter(2)
    function = ts.compile(lambda x: x * weight.exp())
    with torch.no_grad():
        function(torch.ones(2))
    with pytest.raises(RuntimeError, match="computed from a parameter"):
        function(torch.ones(2))


def test_no_grad_holds_inside_a_compiled_function():
    @ts.compile
    def function(x):
        with torch.no_grad():
            square = x * x
        return x + square

    assert torch.autograd.grad(function(x := parameter(2)).sum(), x)[0].tolist() == [1, 1]


def test_a_later_change_to_an_operand_is_harmless_or_raises():
    x, host, tensor = parameter(2), np.float32([2, 2]), torch.full((2,), 2.0)
    held = ts.asarray(host)
    results = (
        ts.multiply(x, host),
        ts.compile(lambda x: x * held)(x),
        ts.compile(lambda x: x * tensor)(x),
        x * tensor,
    )
    host[:] = 9
    ts.add(tensor, 1, out=tensor)
    assert [torch.autograd.grad(y.sum(), x)[0].tolist() for y in results[:2]] == [[2, 2]] * 2
    for y in results[2:]:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def test_transforms_that_hide_a_tensor_s_memory():
    x = torch.ones(3)
    ts.sin(x), ts.sin(x)
    close(torch.func.linearize(ts.sin, x)[1](x), x.cos())
    with pytest.raises(RuntimeError, match="unctionalize"):
        torch.func.functionalize(ts.sin)(x)


def test_our_arrays_beside_a_parameter():
    weight, x = parameter(3), np.float32([[1, 2, 3]])
    for result in (ts.asarray(x) @ weight, ts.matmul(x, weight), ts.compile(lambda x: x @ weight)(x)):
        close(torch.autograd.grad(result.sum(), weight)[0], torch.from_numpy(x[0]))


def test_a_network_passes_gradients_to_its_input():
    weight, x = torch.randn(2, 3), parameter(4, 3)
    found = ts.nn.Sequential(ts.nn.Dense(weight), ts.nn.Tanh())(x)
    close(*(torch.autograd.grad(y.sum(), x) for y in (found, (x @ weight.T).tanh())))


def test_a_result_may_change_in_place_and_an_argument_may_not():
    x = parameter(5)
    ts.softmax(x).mul_(2)[0].backward()
    close(x.grad, torch.autograd.grad(2 * x.softmax(0)[0], x)[0])
    y = ts.sin(inner := x * 1)
    inner += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_no_write_escapes_autograd():
    x, out = parameter(3), torch.zeros(3)
    for write in (lambda: ts.add(x, 1, out), lambda: ts.compile(lambda a, b: ts.add(a, 1, b))(x, out)):
        with pytest.raises(ValueError, match="read-only"):
            write()
    for call in (lambda: ts.copyto(out, x), lambda: ts.asarray(x), lambda: ts.full(2, x[0])):
        with pytest.raises(RuntimeError, match="requires"):
            call()
    assert not out.any()


def test_forward_mode():
    x, weight, tangent = torch.randn(1, 2, 4, 4), torch.randn(3, 2, 3, 3), torch.randn(1, 2, 4, 4)
    expected = torch.func.jvp(
        lambda x: functional.max_pool2d(functional.conv2d(x, weight), 2), (x,), (tangent,)
    )
    function = lambda x: ts.max_pool2d(ts.conv2d(x, weight), 2, return_indices=True)[0]  # noqa: E731
    close(torch.func.jvp(function, (x,), (tangent,)), expected)
    with forward_ad.dual_level():
        close(tuple(forward_ad.unpack_dual(function(dual := forward_ad.make_dual(x, tangent)))), expected)
        with pytest.raises(RuntimeError, match="forward mode"):
            ts.asarray(dual)


def test_the_transforms_of_torch_func():
    x, weight = torch.randn(3, 4), torch.randn(4, 2)
    ours, theirs = (lambda x, m=m: m.sum(m.tanh(m.matmul(x, weight))) for m in (ts, torch))
    for transform in (
        torch.func.grad,
        torch.vmap,
        lambda f: torch.vmap(torch.func.grad(f)),
        torch.func.hessian,
    ):
        close(transform(ours)(x), transform(theirs)(x))


def test_torch_compile_makes_one_graph(place):
    chain = ts.compile(lambda x: ts.tanh(x) * 2)

    def function(x, weight):
        y = chain(ts.conv2d(x + 1, weight, padding=(1, 0)))
        return ts.linalg.svd(ts.reshape(y, (x.shape[0], -1)), full_matrices=False).S.sum()

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for batch in (2, 3):
        given = parameter(batch, 2, 3, 3, device=place), parameter(2, 2, 3, 3, device=place)
        close(*((y, torch.autograd.grad(y, given)) for y in (compiled(*given), function(*given))))


def test_torch_compile_ends_its_graph_where_it_must():
    weight = parameter(3)
    held = ts.compile(lambda x: x * weight)

    def function(x):
        return ts.unique(x + 1).sum() + ts.add(x, np.float32([1, 2, 3])).sum() + held(x).sum()

    found = torch.compile(function, backend="aot_eager")(x := torch.tensor([1.0, 1, 2]))
    close((found, *torch.autograd.grad(found, weight)), (function(x), x))


def test_an_exported_module_runs():
    class Pool(torch.nn.Module):
        def forward(self, x):
            return ts.avg_pool2d(x, 2)

    x = torch.randn(1, 2, 4, 4)
    close(torch.export.export(Pool(), (x,)).module()(x * 2), functional.avg_pool2d(x * 2, 2))


def test_autocast_gives_pytorch_s_dtypes(place):
    x, weight = parameter(1, 2, 4, 4, device=place), parameter(2, 2, 3, 3, device=place)
    pairs = [
        (lambda x: ts.conv2d(x, weight), lambda x: functional.conv2d(x, weight)),
        (lambda x: ts.matmul(x, x), lambda x: x @ x),
        (lambda x: ts.attention(x, x, x), lambda x: functional.scaled_dot_product_attention(x, x, x)),
        (ts.softmax, lambda x: x.softmax(-1)),
        (ts.sum, torch.sum),
        (
            lambda x: ts.grid_sample(x, x[..., :2]),
            lambda x: functional.grid_sample(x, x[..., :2], align_corners=False),
        ),
    ]
    with torch.autocast(place, torch.bfloat16):
        for given in (x, x.detach(), x.bfloat16()):
            assert [ours(given).dtype for ours, _ in pairs] == [theirs(given).dtype for _, theirs in pairs]
        found, expected = (torch.autograd.grad(call(x).float().square().sum(), weight) for call in pairs[0])
    close(found, expected, rtol=0.03, atol=0.3)


def test_channels_last_is_kept(place):
    x, weight = torch.randn(2, 3, 6, 6, device=place), parameter(4, 3, 3, 3, device=place)
    grid = torch.rand(2, 3, 3, 2, device=place)

    def function(x):
        x = ts.conv_transpose2d(x, weight[:3], stride=2)
        return ts.grid_sample(ts.resize(ts.max_pool2d(ts.conv2d(x, weight, padding=1), 2), 4), grid)

    found, expected = function(x.contiguous(memory_format=torch.channels_last)), function(x)
    assert (found.is_contiguous(memory_format=torch.channels_last), expected.is_contiguous()) == (True, True)
    close(
        *((y, torch.autograd.grad(y.square().sum(), weight)) for y in (found, expected)), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("seed", range(12))
def test_conv_transpose2d_is_pytorch_s(seed):
    rng = np.random.default_rng(seed)
    stride, dilation, size, lengths = rng.integers(1, 4, (4, 2)).tolist()
    options = {"stride": stride, "dilation": dilation, "groups": (groups := 1 + seed % 2)}
    options["output_padding"] = rng.integers(np.maximum(stride, dilation)).tolist()
    options["padding"] = rng.integers(
        (np.subtract(size, 1) * dilation + np.subtract(lengths, 1) * stride) // 2 + 1
    ).tolist()
    given = [torch.from_numpy(rng.standard_normal(s)) for s in ((2, 2, *lengths), (2, 3, *size), 3 * groups)]
    expected = functional.conv_transpose2d(*given, **options)
    close(ts.conv_transpose2d(*given, **options), expected)
    last = ts.conv_transpose2d(given[0][0].permute(1, 2, 0), *given[1:], layout="channels_last", **options)
    close(last, expected[0].permute(1, 2, 0))
