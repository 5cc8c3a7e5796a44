import itertools

import numpy as np
import pytest

import tensight as ts
from support import reference
from tensight.algorithms.windows import as_images, check_window


def along(length, *arguments):
    return check_window("op", 1, *arguments).over("op", [length])[0]


def test_output_sizes_are_the_number_of_windows():
    for length, size, stride, padding, dilation, ceil_mode in itertools.product(
        [7, 8, 9], [2, 3, 4], [1, 2, 3, 5], [0, 1], [1, 2], [False, True]
    ):
        arguments = (size, stride, padding, dilation, ceil_mode)
        expected = reference.windows(np.zeros((1, 1, length)), (size,), *arguments[1:]).shape[2]
        assert along(length, *arguments).outputs == expected, (length, arguments)


def test_same_puts_the_odd_element_at_the_end():
    assert along(6, 3, 2, "same")[-3:] == (0, 1, 3)
    assert along(5, 3, 1, "same", 2)[-3:] == (2, 2, 5)
    assert along(6, 1, 3, "same")[-3:] == (0, 0, 2)


def test_overhang_counts_what_the_last_window_reaches():
    assert along(8, 3, 2, 1).overhang == 0
    assert along(8, 3, 2, 1, 1, True).overhang == 2


def test_padding_is_a_number_or_a_pair_for_each_axis():
    assert check_window("op", 2, 3, padding=1).padding == ((1, 1), (1, 1))
    assert check_window("op", 2, 3, padding=(1, 2)).padding == ((1, 1), (2, 2))
    assert check_window("op", 2, np.array([3, 3]), padding=[np.int64(1), [0, 2]]).padding == ((1, 1), (0, 2))
    assert check_window("op", 2, 3, padding="valid").padding == ((0, 0), (0, 0))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"size": 2.0}, TypeError, "kernel_size must be an integer or 2 of them"),
        ({"size": (2, 2, 2)}, ValueError, "kernel_size must be an integer or 2 of them"),
        ({"dilation": 0}, ValueError, "dilation must be at least 1"),
        ({"padding": -1}, ValueError, "padding must be at least 0"),
        ({"padding": (1, 1, 1, 1)}, ValueError, "padding must have .* each of 2 axes"),
        ({"padding": "SAME"}, ValueError, 'padding must be "valid", "same"'),
    ],
)
def test_bad_arguments_are_named(arguments, error, words):
    with pytest.raises(error, match=f"op: {words}"):
        check_window("op", 2, **({"size": 2} | arguments))


def test_either_layout_is_viewed_as_a_channels_first_batch():
    x = np.arange(24).reshape(2, 3, 4)
    for layout, expected in [("channels_first", x), ("channels_last", x.transpose(2, 0, 1))]:
        images = as_images("op", x.shape, 2, layout)
        assert images.shape == x.shape
        np.testing.assert_array_equal(images.view(ts.asarray(x)), expected[None])
    with pytest.raises(ValueError, match="op: layout"):
        as_images("op", x.shape, 2, "NHWC")
