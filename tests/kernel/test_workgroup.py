"""Reductions and scans across a workgroup, and across thread groups within one."""

import numpy as np
import pytest

import tensight as ts
from tensight import kernel as k
from tensight.array import empty, launch

WORKGROUPS = 3


def run(kernel, device, size, rows, **constants):
    """The kernel's input and its `rows` results, each as (workgroups, threads)."""
    is_gpu = device.target.is_gpu
    size = size if is_gpu else device.target.lanes
    values = np.random.default_rng(size).integers(-99, 99, (WORKGROUPS, size), np.int32)
    out = empty((WORKGROUPS, size, rows), k.i32, device)
    shaped, grid = (kernel.with_workgroup(size), (size, WORKGROUPS)) if is_gpu else (kernel, WORKGROUPS)
    launch(shaped, grid, out, ts.asarray(values, device=device), **constants)
    return values, np.moveaxis(np.asarray(out), 2, 0)


def _own():
    return k.position()[1] * k.workgroup.size() + k.workgroup.index()


def _sum_and_maximum(a, b):
    return [a[0] + b[0], k.maximum(a[1], b[1])]


@k.kernel(subgroup=True)
def _in_groups(out, values, *, threads, spacing):
    own = values[_own()]
    reduced = k.workgroup.reduce(_sum_and_maximum, [own, own], threads, spacing)
    out.store_wide(4 * _own(), [*reduced, *k.workgroup.scan(own, threads, spacing)])


@pytest.mark.parametrize(("threads", "spacing"), [(None, 1), (4, 1), (64, 1), (16, 8), (64, 4)])
def test_each_thread_group_gets_its_own_reduction_and_scan(every_path, threads, spacing):
    if not every_path.target.is_gpu:
        threads, spacing = None, 1
    values, found = run(_in_groups, every_path, 256, 4, threads=threads, spacing=spacing)
    groups = values.reshape(-1, threads or values.shape[1], spacing)
    total = groups.sum(1, keepdims=True)
    expected = total, groups.max(1, keepdims=True), groups.cumsum(1) - groups, total
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(result.reshape(groups.shape), np.broadcast_to(wanted, groups.shape))


@k.kernel(subgroup=True)
def _whole(out, values, *, count):
    own = values[_own()]
    greatest = k.workgroup.reduce(_sum_and_maximum, [own, own], is_fenced=True)[1]
    out.store_wide((count + 1) * _own(), [greatest, *k.workgroup.sums([own * n for n in range(count)])])


@pytest.mark.parametrize("size", [32, 96, 224])
def test_a_workgroup_of_any_number_of_subgroups(every_path, size):
    values, (greatest, *totals) = run(_whole, every_path, size, 14, count=13)
    assert (greatest == values.max(1, keepdims=True)).all()
    assert (totals == np.arange(13)[:, None, None] * values.sum(1, keepdims=True)).all()
