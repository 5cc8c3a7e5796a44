"""`deform_conv2d`, against the definition in float64."""

import itertools

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

import tensight as ts
from tensight.routines.deformable import deform_conv2d


def reference(x, offset, weight, bias, stride, padding, dilation, mask):
    (batch, channels), (outputs, depth, rows, columns) = x.shape[:2], weight.shape
    size, sets = offset.shape[2:], offset.shape[1] // (2 * rows * columns)
    offset, mask = (
        offset.reshape(batch, sets, rows, columns, 2, *size),
        mask.reshape(batch, sets, rows, columns, *size),
    )
    out, share = np.zeros((batch, outputs, *size)) + bias[:, None, None], outputs * depth // channels
    for image, channel, row, column in itertools.product(*map(range, (batch, channels, rows, columns))):
        tap = image, channel * sets // channels, row, column
        start = np.multiply((row, column), dilation) - padding
        at = np.indices(size) * np.reshape(stride, (2, 1, 1)) + start[:, None, None] + offset[tap]
        values = (
            map_coordinates(x[image, channel].astype(float), at, order=1, mode="grid-constant") * mask[tap]
        )
        group = slice(channel // depth * share, (channel // depth + 1) * share)
        out[image, group] += weight[group, channel % depth, row, column, None, None] * values
    return out


def case(groups, sets, size):
    rng = np.random.default_rng(0)
    shapes = (2, 12, 9, 11), (2, 12 * sets, *size), (4, 12 // groups, 3, 2), (4,), (2, 6 * sets, *size)
    x, offset, weight, bias, mask = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    return x, 2 * offset, weight, bias, mask


def test_groups_masks_strides_and_dilation_follow_the_definition(device):
    x, offset, weight, bias, mask = case(2, 3, (5, 13))
    steps = (2, 1), (1, 2), (1, 2)
    found = deform_conv2d(ts.asarray(x, device=device), offset, weight, bias, *steps, mask)
    np.testing.assert_allclose(found, reference(x, offset, weight, bias, *steps, mask), atol=5e-5)


def test_without_offsets_it_is_a_convolution():
    x, offset, weight, _, _ = case(1, 1, (7, 10))
    np.testing.assert_allclose(deform_conv2d(x, 0 * offset, weight), ts.conv2d(x, weight), atol=5e-5)
    assert deform_conv2d(x[:0], offset[:0], weight).shape == (0, 4, 7, 10)


@pytest.mark.parametrize(("number", "name"), list(enumerate(["weight", "offset", "weight", "bias", "mask"])))
def test_an_array_of_the_wrong_shape_is_named(number, name):
    given = list(case(1, 1, (7, 10)))
    given[number] = given[number][:3] if name == "bias" else given[number][:, :5]
    with pytest.raises(ValueError, match=f"deform_conv2d: {name} must have shape"):
        deform_conv2d(*given[:4], mask=given[4])
