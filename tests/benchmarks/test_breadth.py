import inspect

import pytest

import tensight as ts
from benchmarks import chart, figures, page
from benchmarks.breadth import ranking

NOT_OPERATIONS = """
    devices on synchronize asarray explain array asnumpy from_dlpack empty_cache can_cast finfo iinfo isdtype
    result_type broadcast_shapes precision
"""
VIEWS = """
    transpose squeeze expand_dims broadcast_to positive array_split atleast_1d atleast_2d atleast_3d broadcast_arrays
    diagonal dsplit flip fliplr flipud hsplit ix_ matrix_transpose moveaxis ravel real rot90 sliding_window_view split
    swapaxes unstack vsplit
"""
# Each is a few calls of functions that have rows, or another rule for the elementwise kernel.
TIMED_THROUGH_ANOTHER = """
    match_padded collect inv_ex solve_ex svd_ex cholesky_ex eigh_ex allclose append argpartition argwhere array_equal
    average bitwise_count cbrt column_stack compress cond conjugate convolve copyto corrcoef correlate cumulative_prod
    cumulative_sum deg2rad delete diag digitize divmod dstack empty empty_like extract fabs fill_diagonal flatnonzero
    fmin heaviside histogram2d histogramdd identity imag indices inner insert interp intersect1d isneginf isposinf
    kron lexsort linspace logspace lstsq matrix_norm matrix_power matrix_rank meshgrid multi_dot nanargmax nanargmin
    nanmax nanmedian nanmin nanpercentile nanprod nanquantile nanstd nanvar partition percentile polyval put
    put_along_axis putmask rad2deg ravel_multi_index setdiff1d signbit tensordot trace triu
    union1d unique_all unique_counts unique_inverse unique_values unravel_index vdot vector_norm vstack
    block nancumsum packbits polyfit select unpackbits unwrap polar stop_gradient grad value_and_grad
    vjp deform_conv2d erf
"""
NOT_IN_PYTORCH = "nms"


@pytest.fixture
def measure(torch):
    return pytest.importorskip("benchmarks.breadth.measure")


def test_every_public_operation_has_rows(measure):
    public = {
        name
        for module in (ts, ts.linalg)
        for name in module.__all__
        if inspect.isroutine(function := getattr(module, name)) and function.__name__ == name
    }
    covered = {name.removeprefix("linalg.") for name in measure.operations()}
    assert public - covered == set(
        f"{NOT_OPERATIONS} {VIEWS} {TIMED_THROUGH_ANOTHER} {NOT_IN_PYTORCH}".split()
    )


def test_a_wrong_answer_is_a_failure_and_is_not_timed(measure, monkeypatch):
    monkeypatch.setattr("benchmarks.breadth.case.USUAL_ON_CPU", 1000)
    assert not measure.measure(("floor", 0), 0, "cpu", all_peers=True, timed=False).failure
    monkeypatch.setattr(ts, "floor", ts.ceil)
    row = measure.measure(("floor", 0), 0, "cpu", all_peers=True, timed=True)
    assert ("relative error" in row.failure, row.seconds) == (True, {})


def test_the_summary_gives_the_geometric_mean_and_counts_slow_losses():
    def row(operation, ours, theirs):
        return ranking.Measured(
            operation, 0, "all", "usual", "NumPy", "", {"tensight": ours, "PyTorch": theirs}
        )

    text = next(ranking.summary([row("a", 1, 16), row("a", 1, 1), row("b", 2, 1), row("c", 2e-6, 1e-6)]))
    assert "**1.41 times eager PyTorch**, or 1.00 with equal weight" in text
    assert "Of the 3 that take over 100 µs, 1 fell under" in text


def test_the_page_and_the_chart_show_the_saved_figures():
    text = (page.DOCS / "performance.md").read_text("utf-8")
    assert page.rewritten(text, figures.saved()) == text
    assert chart.draw(figures.saved()) == (page.DOCS / "speed.svg").read_text("utf-8")
