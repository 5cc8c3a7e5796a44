import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensight as ts
from benchmarks.ops.geometry_scenes import scene
from support.offline import CompileForCuda, CompileForProcessor
from tensight.backends.cpu.compiler import Processor
from tensight.geometry import search
from tensight.graph import primitive
from tensight.vision import find_fundamental, find_geometry_padded, find_homography

FIND = {"homography": find_homography, "fundamental": find_fundamental}
COUNTS = [301, 0, 40, 3, 256, 90]
SHARES = [0.5, 1, 0.9, 1, 0.7, 0]


def batch(geometry, capacity=301):
    """The padding holds matches that fit, so reading it would show."""
    scenes = [scene(geometry, capacity, share, seed) for seed, share in enumerate(SHARES)]
    return [np.stack([made[image] for made in scenes]) for image in range(2)]


@pytest.mark.parametrize("geometry", FIND)
def test_a_pair_gives_the_same_bits_in_a_batch_as_alone(geometry, device):
    points0, points1 = batch(geometry)
    with ts.on(device):
        together = find_geometry_padded(points0, points1, COUNTS, geometry=geometry, seed=5)
        alone = [
            FIND[geometry](a[:n], b[:n], seed=5) for a, b, n in zip(points0, points1, COUNTS, strict=True)
        ]
    assert [found.model is not None for found in alone] == [True, False, True, False, True, False]
    for model, inliers, count, found in zip(*together, alone, strict=True):
        assert_array_equal(model, 0 if found.model is None else found.model)
        assert_array_equal(inliers, np.pad(found.inliers, (0, len(inliers) - len(found.inliers))))
        assert count == found.inliers.sum()


def test_a_batch_too_large_for_the_scratch_memory_is_searched_in_chunks(device, monkeypatch):
    points = batch("fundamental")
    with ts.on(device):
        whole = find_geometry_padded(*points, COUNTS)
        monkeypatch.setattr(search, "_SCRATCH_BYTES", 150_000)
        parts = find_geometry_padded(*points, COUNTS, max_samples=8191)  # as many blocks, but a new plan
    for found, expected in zip(parts, whole, strict=True):
        assert_array_equal(found, expected)


def test_the_padded_form_can_be_recorded_and_replayed_on_other_counts(device):
    verify = primitive(find_geometry_padded)
    points = [ts.asarray(some, device=device) for some in batch("fundamental")]
    for counts in COUNTS, COUNTS[::-1], [-1, 10**6, 0, 0, 0, 0], COUNTS:
        found = verify(*points, ts.asarray(counts, np.int32, device))
        expected = find_geometry_padded(*points, ts.asarray(np.clip(counts, 0, 301), np.int32, device))
        assert np.asarray(expected.inlier_counts).any()
        assert_array_equal(np.asarray(found.inliers), np.asarray(expected.inliers))


@pytest.mark.parametrize(("pairs", "capacity"), [(0, 9), (2, 0), (1, 1)])
def test_empty_batches(pairs, capacity, device):
    points = np.zeros((pairs, capacity, 2))
    with ts.on(device):
        found = find_geometry_padded(points, points)
    assert [array.shape for array in found] == [(pairs, 3, 3), (pairs, capacity), (pairs,)]
    assert not any(array.any() for array in found)


def test_bad_arguments_are_named():
    points = np.zeros((2, 9, 2))
    with pytest.raises(ValueError, match=r"find_geometry_padded: counts must have shape \(2,\)"):
        find_geometry_padded(points, points, [9])
    with pytest.raises(TypeError, match="counts must be integers"):
        find_geometry_padded(points, points, [9.0, 9.0])
    with pytest.raises(ValueError, match=r"\(pairs, capacity, 2\), not \(9, 2\)"):
        find_geometry_padded(points[0], points[0])
    with pytest.raises(ValueError, match="geometry must be"):
        find_geometry_padded(points, points, geometry="essential")


def kernels_built(device):
    points = ts.asarray(np.zeros((2, 50, 2), np.float32), device=device)
    for geometry in FIND:
        FIND[geometry](points[0], points[1])
    return device.built


def test_the_kernels_compile_as_cuda():
    pytest.importorskip("cupy")
    names = {cubin.name.removesuffix("_kernel") for cubin in kernels_built(CompileForCuda(90))}
    stages = "pack_input", "normalise", "hypotheses", "refine", "guided_pools", "verify"
    assert names == {f"ransac_{stage}" for stage in stages}


@pytest.mark.exhaustive
def test_the_kernels_compile_for_arm():
    built = kernels_built(CompileForProcessor(Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")))
    assert len(set(built)) == 9
