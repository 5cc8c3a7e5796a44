"""Small models that are written as text: calling one, sizes, branches, conversion, and bad input."""

import pickle

import numpy as np
import pytest

import tensight as ts
from support import processes
from tensight.onnx import ModelError, interpreter

onnx = pytest.importorskip("onnx")
X = np.random.default_rng(0).standard_normal((3, 4), np.float32)


def parsed(graph, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> {graph}')


def load(graph, device="cpu", opset=17, **options):
    return ts.onnx.load(parsed(graph, opset).SerializeToString(), device=device, **options)


PAIR = "g (float[n, 4] a, float[n, 4] b) => (float[n, 4] sum, float[n, 4] same) { sum = Add(a, b) same = Identity(a) }"


def test_a_model_is_called_as_a_function_or_as_a_session(device):
    model = load(PAIR, device)
    assert model.get_inputs()[1] == ("b", ["n", 4], "tensor(float)")
    assert [x.name for x in model.get_outputs()] == ["sum", "same"]
    for total, same in (model(X, b=2 * X), model.run(["same", "sum"], {"b": 2 * X, "a": X})[::-1]):
        assert type(total) is np.ndarray
        np.testing.assert_array_equal(total, X + 2 * X)
        assert np.array_equal(same, X) and not np.shares_memory(same, X)  # noqa: PT018
    total, _ = model(ts.asarray(X, device=device), X.tolist())
    assert (type(total), total.device) == (ts.Array, model.device)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(X, X)[0], 2 * X)


def test_outputs_are_writable_and_share_no_memory():
    outputs = load("""g (float[3, 4] x) => (float[3, 4] a, float[12] b, float[3, 4] c, int64[2] shape)
        <int64[2] shape = {3, 4}, int64[1] flat = {-1}> { a = Neg(x)  b = Reshape(a, flat)  twice = Add(x, x)
        c = Expand(twice, shape) }""")(X)
    assert all(x.flags.writeable for x in outputs)
    assert not np.shares_memory(*outputs[:2])


def test_tensors_give_tensors(device, torch):
    total, _ = load(PAIR, device)(*[torch.from_numpy(X)] * 2)
    assert torch.equal(total, torch.from_numpy(2 * X))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model(X), ValueError, r"inputs are \['a', 'b'\], but it was given \['a'\]"),
        (lambda model: model(X, c=X), ValueError, r"given \['a', 'c'\]"),
        (lambda model: model(X, X, a=X), ValueError, "2 by position"),
        (lambda model: model.run(["y"], {"a": X, "b": X}), ValueError, r"outputs are \['sum', 'same'\]"),
        (lambda model: model(X, X.astype("f8")), TypeError, "'b' must be float32, not float64"),
        (lambda model: model(X, None), TypeError, "'b' must be float32, which cannot hold this NoneType"),
        (lambda model: model(X, [[1], []]), TypeError, "'b' must be float32, which cannot hold this list"),
        (lambda _: load("g (int32 i) => (int32 j) { j = Abs(i) }")(2**40), TypeError, "'i' must be int32"),
        (
            lambda _: load("g (float w) => (float y) <float w = {1}> { y = Abs(w) }")(w=2),
            ValueError,
            r"has an initializer .* \['w'\] cannot be given",
        ),
        (lambda model: model(X.T, X), ValueError, r"'a' must have shape \['n', 4\], not \[4, 3\]"),
        (
            lambda model: model(X, X[:2]),
            ValueError,
            r"Add node 'sum' failed on float32 \(3, 4\), float32 \(2, 4\)",
        ),
        (lambda model: ts.compile(lambda x: model(x, x))(X), RuntimeError, "compiles itself"),
    ],
)
def test_a_wrong_call_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(load(PAIR))


def test_arithmetic_on_shapes_stays_symbolic(monkeypatch):
    traces, original = [], interpreter._Nodes.trace
    monkeypatch.setattr(interpreter._Nodes, "trace", lambda *args: (traces.append(None), original(*args))[1])
    model = load("""g (float[n, 4] x) => (float[m] y, int64[1] half)
        <int64[1] zero = {0}, int64[1] two = {2}, int64[1] rest = {-1}, float scale = {0.5}> {
        shape = Shape(x)  rows = Gather(shape, zero)  real = Cast<to = 1>(rows)  scaled = Mul(real, scale)
        whole = Floor(scaled)  half = Cast<to = 7>(whole)  top = Slice(x, zero, half, zero)
        twice = Mul(half, two)  new = Concat<axis = 0>(twice, rest)  pairs = Reshape(top, new)
        flat = Reshape(pairs, rest)  y = Add(flat, real) }""")
    for rows in (21, 23, 30, 26, 35):
        x = np.arange(4 * rows, dtype="f4").reshape(rows, 4)
        y, half = model(x)
        assert (y.tolist(), half.tolist()) == ((x[: rows // 2].ravel() + rows).tolist(), [rows // 2])
    assert len(traces) == 1


def test_a_branch_and_a_size_may_depend_on_the_data(device):
    model = load(
        """g (float[n] x) => (float[m] y) <float zero = {0}, int64[1] flat = {-1}> {
        top = ReduceMax<keepdims = 0>(x)  any = Greater(top, zero)
        y = If(any) <
            then_branch = t () => (float[m] out) {
                mask = Greater(x, zero)  at = NonZero(mask)  places = Reshape(at, flat)  kept = Gather(x, places)
                out = Div(kept, top) },
            else_branch = e () => (float[m] out) { out = Neg(x) }> }""",
        device,
    )
    for x, expected in [([1, -2, 4], [0.25, 1]), ([-1, -2, 0], [1, 2, 0]), ([2, 1, 2], [1, 0.5, 1])]:
        assert model(np.float32(x)).tolist() == expected


def test_functions_and_sequences_are_expanded():
    model = load("""g (float[3, 4] x) => (float[3, 4] y, float[3, 2] last) <int64 two = {2}, int64 end = {-1}> {
        leaky = own.Leaky<slope = 0.5>(x)  parts = SplitToSequence<axis = 1>(leaky, two)
        y = ConcatFromSequence<axis = 1>(parts)  right = SequenceAt(parts, end)
        pair = SequenceConstruct(y, right)  last = SequenceAt(pair, end) }
        <domain: "own", opset_import: ["": 17]> Leaky <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""")
    y, last = model(X)
    np.testing.assert_array_equal(y, np.maximum(X, X / 2))
    np.testing.assert_array_equal(last, y[:, 2:])


def test_a_box_that_names_no_image_raises(device):
    text = "g (float[b, 1, 8, 8] x, float[n, 4] boxes, int32[m] at) => (float[n, 1, 1, 1] y)"
    model = load(text + " { y = RoiAlign(x, boxes, at) }", device)
    box = np.float32([[1, 1, 5, 5]])
    for batch in 2, 3, 5:
        x = np.ones((batch, 1, 8, 8), "f4").cumsum(0)
        assert model(x, box, [batch - 1]).item() == pytest.approx(batch)
        for at in -1, batch:
            with pytest.raises(IndexError, match="RoiAlign node 'y'"):
                model(x, box, [at])
    assert model(x, box[:0], np.int32([])).shape == (0, 1, 1, 1)
    with pytest.raises(ValueError, match="batch indices"):
        model(x, box, [0, 0])


def test_an_index_out_of_bounds_raises(device):
    model = load("g (float[3, 4] x, int32[1] at) => (float[1, 4] y) { y = Gather(x, at) }", device)
    np.testing.assert_array_equal(model(X, [-3]), X[:1])
    with pytest.raises(IndexError, match="Gather node 'y' was given an index that is out of bounds"):
        model(X, [3])


@pytest.mark.parametrize("square", ["Pow(wide, two)", "Mul(wide, wide)"])
def test_a_converted_model_keeps_its_sums_in_float32(device, square):
    """The squares, and their sum, are past float16's range."""
    graph = """g (float[3, 4] x) => (float[3, 4] y) <float[4, 4] w = {300,0,0,0, 0,300,0,0, 0,0,300,0, 0,0,0,300},
        float two = {2}, float eps = {1e-12}> { wide = MatMul(x, w)  squares = SQUARE
        mean = ReduceMean<axes = [1]>(squares)  shifted = Add(mean, eps)  root = Sqrt(shifted)  y = Div(wide, root) }"""
    found, expected = (
        load(graph.replace("SQUARE", square), device, dtype="float16")(X),
        X / np.sqrt((X * X).mean(1, keepdims=True)),
    )
    assert found.dtype == np.float32
    assert 1e-5 < abs(found - expected).max() < 3e-3


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Add(p, k)", [1500.5, 2049.5, 70000.5]),
        ("y = Add(p, grid)", [1500.5, 2049.5, 70000.5]),
        (
            "whole = Cast<to = 6>(k)  real = Cast<to = 1>(whole) y = Add(p, real)  later = MatMul(y, w)",
            [1500.5, 2049.5, 70000.5],
        ),
        ("mask = Mul(k, low)  sum = Add(p, mask)  s = Softmax(sum)  y = MatMul(s, w)", [1, 0, 0]),
        (
            "negative = Mul(p, less)  sum = Add(negative, masks)  s = Softmax(sum)  y = MatMul(s, w)",
            [float(np.float16(1 / 3))] * 3,
        ),
        # A residual stream is rounded, even after a value that comes from integers.
        (
            "whole = Cast<to = 6>(x)  real = Cast<to = 1>(whole)  a = Add(p, real) "
            "b = Add(a, k)  y = Add(b, p)  later = MatMul(y, w)",
            [1501, 2050, np.inf],
        ),
    ],
)
def test_a_converted_model_rounds_only_on_the_way_to_a_product(nodes, expected):
    graph = """g (float[1, 3] x, float[1, 3] k) => (float[1, 3] y) <float[3, 3] w = {1,0,0, 0,1,0, 0,0,1},
        float[3] grid = {1500, 2049, 70000}, float low = {-1e9}, float less = {-99},
        float[3] masks = {-1e9, -1e9, -1e9}> { p = MatMul(x, w) NODES }"""
    found = load(graph.replace("NODES", nodes), dtype="float16")([[0.5] * 3], [[1500, 2049, 70000]])
    assert found.tolist() == [expected]


@pytest.mark.parametrize(
    ("opset", "options", "length", "scale", "expected"),
    [
        (10, 'mode = "nearest"', 5, 0.6, [0, 2, 4]),
        (17, 'mode = "linear"', 5, 1.05, [0, 1, 2, 3, 4]),
        (17, 'nearest_mode = "round_prefer_ceil"', 20, 0.3, [1, 5, 8, 11, 15, 18]),
        (
            17,
            'nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"',
            36,
            0.3,
            [0, 3, 6, 10, 13, 16, 20, 23, 26, 29],
        ),
    ],
)
def test_resizing_takes_onnx_runtime_s_pixels(device, opset, options, length, scale, expected):
    inputs = "x, s" if opset == 10 else "x, , s"
    graph = f"g (float[n] x) => (float[m] y) <float[1] s = {{{scale}}}> {{ y = Resize<{options}>({inputs}) }}"
    assert load(graph, device, opset)(np.arange(length, dtype="f4")).tolist() == expected


def test_everything_that_is_lacking_is_listed():
    graph = """g (float[3] x, string[1] s) => (float[3] y) { a = Det(x)  b = own.Thing(a)
        y = Loop("", "", b) <body = l (int64 i, bool c, float[3] v) => (bool d, float[3] w) {
            d = Identity(c)  w = DFT(v) }> }"""
    with pytest.raises(ModelError, match=r"lacks: DFT, Det, Loop, own\.Thing, the dtype string$"):
        load(graph)
    for opset, message in [(6, "Add from before opset 9"), (99, "opset 99")]:
        with pytest.raises(ModelError, match=message):
            load(PAIR, opset=opset)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("{ y = Relu(z) }", "'z' is used before"),
        ("{ y = Relu(x)  y = Relu(x) }", "'y' is defined twice"),
        ('{ y = BitShift<direction = "UP">(x, x) }', "lacks: BitShift with direction 'UP'"),
        ("{ y = Relu(x, x) }", "damaged.*input size 2"),
        ("{ y = Relu<alpha = 1.0>(x) }", "damaged.*alpha"),
        ("<float[3] w = {1, 2}> { y = Add(x, w) }", "damaged.*size 2"),
        ('{ y = own.F(x) } <domain: "own"> F (a) => (b) { b = own.F(a) }', "nested 16 deep"),
    ],
)
def test_a_graph_that_makes_no_sense_is_refused(graph, message):
    with pytest.raises(ModelError, match=message):
        load(f"g (float[3] x) => (float[3] y) {graph}")


def test_a_damaged_file_is_refused(tmp_path):
    whole = parsed(PAIR).SerializeToString()
    for data in (b"", b"\x89PNG\r\n" * 9, whole[: len(whole) // 2]):
        (tmp_path / "model.onnx").write_bytes(data)
        with pytest.raises(ModelError, match=r"model\.onnx"):
            ts.onnx.load(tmp_path / "model.onnx")
    with pytest.raises(ModelError, match="it is a folder"):
        ts.onnx.load(tmp_path)
    with pytest.raises(FileNotFoundError):
        ts.onnx.load(tmp_path / "missing.onnx")


def saved_with_data(folder, location, **entries):
    model = parsed("g (float[3, 4] x) => (float[3, 4] y) { y = Add(x, w) }")
    tensor = model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=X.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_only_from_the_model_s_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for place in (folder, tmp_path):
        (place / "data").write_bytes(bytes(8) + X.tobytes())
    (folder / "link").symlink_to(tmp_path / "data")
    np.testing.assert_array_equal(
        ts.onnx.load(saved_with_data(folder, "data", offset=8), device="cpu")(X), 2 * X
    )
    for location in ("../data", tmp_path / "data", "link"):
        with pytest.raises(ModelError, match="outside the model's folder"):
            ts.onnx.load(saved_with_data(folder, location))
    for location, offset, message in [("none", 0, "not a file"), ("data", 9, "its 48 bytes at offset 9")]:
        with pytest.raises(ModelError, match=message):
            ts.onnx.load(saved_with_data(folder, location, offset=offset))
    with pytest.raises(ModelError, match="by its path"):
        ts.onnx.load(saved_with_data(folder, "data").read_bytes())


def test_external_data_may_be_linked_beside_the_model_as_in_the_hub_s_cache(tmp_path):
    for name in ("blobs", "snapshot"):
        (tmp_path / name).mkdir()
    (tmp_path / "blobs/1234").write_bytes(X.tobytes())
    (tmp_path / "snapshot/data").symlink_to("../blobs/1234")
    (tmp_path / "snapshot/model.onnx").symlink_to(saved_with_data(tmp_path / "blobs", "data"))
    np.testing.assert_array_equal(ts.onnx.load(tmp_path / "snapshot/model.onnx", device="cpu")(X), 2 * X)


def test_without_the_onnx_package_the_extra_is_named():
    program = """
        import sys
        sys.modules["onnx"] = None
        import tensight as ts
        try:
            ts.onnx.load("model.onnx")
        except ImportError as error:
            print(error)
    """
    assert "install tensight's `onnx` extra" in processes.run(program)


def test_errors_of_shapes_are_in_the_model_s_terms():
    pool = load("g (float[3, 4] x) => (float[] y) { y = MaxPool <kernel_shape = [2, 2]> (x) }")
    with pytest.raises(ValueError, match="a 2D window needs an input with 4 axes, not 2"):
        pool(X)
    join = load("""g (float[1, 3, 4, 6] x) => (float[] y) {
        small = MaxPool <kernel_shape = [2, 2]> (x)  y = Concat <axis = 1> (small, x) }""")
    with pytest.raises(ValueError, match=r"\(1, 3, 3, 5\).*may differ only along axis 1$"):
        join(np.zeros((1, 3, 4, 6), np.float32))
