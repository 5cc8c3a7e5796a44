"""Integer sums into a few elements, such as a histogram's, by atomics on shared memory."""

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, launch
from tensight.ops.indexing.kernels.problem import Matrix, Rows

SHARED_WORDS = 8192
_THREADS = 512
_UNROLL = 8  # indices that a thread loads before it needs one


@k.kernel(block=(_THREADS, 1), padded=True)
def _scatter_shared(
    totals: k.Ref, rows: Rows, values: Matrix, count: k.Value, cells: k.Value, copies: k.Value, share: k.Value
) -> None:
    """A workgroup sums its `share` of the elements by itself. Neighbouring threads use different copies of a cell."""
    thread, threads, sums = k.workgroup.index(), k.workgroup.size(), k.shared(SHARED_WORDS, k.i32)
    for at in k.loop(thread, cells * copies, threads):
        sums[at] = 0
    k.barrier()
    start, own = k.position()[0] // threads * share, sums.shifted(thread % copies)
    for first in k.loop(start + thread, start + k.minimum(share, count - start), _UNROLL * threads):
        places = [first + n * threads for n in range(_UNROLL)]
        elements = [rows.split(k.minimum(at, count - 1)) for at in places]
        loaded = [(rows.indices[update], column, values.read(update, column)) for update, column in elements]
        for at, (index, column, value) in zip(places, loaded, strict=True):
            with k.if_(at < count), rows.at(index) as row:
                own.atomic("add", rows.cell(row, column) * copies, value)
    k.barrier()
    for cell in k.loop(thread, cells, threads):
        total = k.var(0, k.i32)
        for copy in k.loop(0, copies):
            total.set(total + sums[cell * copies + copy])
        with k.if_(total != 0):
            totals.atomic("add", cell, total.get())


def add(totals: Array, rows: Rows, values: Matrix, count: int) -> None:
    """Add `count` elements of the values to up to `SHARED_WORDS` int32 totals."""
    step, workgroups = _UNROLL * _THREADS, ceil_div(totals.device.parallelism, 8)
    share = step * ceil_div(count, step * workgroups)
    copies = symbolic.min(SHARED_WORDS // totals.size, k.WARP)
    launch(
        _scatter_shared,
        _THREADS * ceil_div(count, share),
        totals,
        rows,
        values,
        count,
        totals.size,
        copies,
        share,
    )
