"""WGSL and Direct3D's FXC accept a barrier only where they can prove that the whole workgroup reaches it.

wgpu does not check that, so these tests apply WGSL's rules to the printed text.
"""

import re

import numpy as np
import pytest

import tensight as ts
from support.devices import required
from support.offline import CompileOnly
from support.tour import STOPS
from tensight import kernel as k
from tensight.array import launch
from tensight.kernel.codegen.wgsl import print_wgsl

WEBGPU = k.Target("webgpu", 32)


def names(text):
    return set(re.findall(r"(?<![.\w])[A-Za-z_]\w*", re.sub(r"workgroupUniformLoad\(&\w+\)", "", text)))


def divergent_barriers(source):
    """The lines with a barrier whose control flow depends on the thread, or on memory that threads can write."""
    head, body = source.split("local_index: u32) {\n")
    varying = {"local_index", *re.findall(r"var<(?:private|workgroup|storage, read_write)> (\w+)", head)}
    sources, barriers = {}, []  # what each name is computed from; and each block, which is named by its line
    blocks, loops = ["main"], []
    for number, line in enumerate(map(str.strip, body.splitlines()[:-1])):
        if re.search("workgroupBarrier|workgroupUniformLoad", line):
            barriers.append((blocks[-1], line))
        if line == "}":
            loops = [loop for loop in loops if loop != blocks[-1]]
            blocks.pop()
        elif line == "loop {" or re.fullmatch(r"if .*\{", line):
            sources[number] = names(line) | {blocks[-1]}
            blocks.append(number)
            loops += [number] * (line == "loop {")
        elif re.search(r"\b(return|break|continue);", line):
            left = "main" if "return" in line else loops[-1]
            sources.setdefault(left, set()).update(names(line), [blocks[-1]])
        else:
            for name in re.findall(r"(\w+)(?:: \w+|\[.*\])? = ", line):
                sources.setdefault(name, set()).update(names(line), [blocks[-1]])
    assert blocks == ["main"]
    while more := {name for name, used in sources.items() if name not in varying and used & varying}:
        varying |= more
    return [line for block, line in barriers if block in varying]


def workgroup_bytes(source):
    """As WebGPU counts them, with each variable rounded up to 16."""
    total = 0
    for kind in re.findall(r"var<workgroup> \w+: (.*);", source):
        counts = [int(count) for count in re.findall(r"(?:vec|, )(\d+)", kind)]
        total += -(-int(np.prod(counts)) * (8 if re.search("[if]64", kind) else 4) // 16) * 16
    return total


class Traced(CompileOnly):
    def __init__(self):
        super().__init__(WEBGPU)
        self.parallelism = 4096

    def compile(self, kernel, variant):
        self.built.append(kernel.trace(variant, self.target))


@pytest.mark.exhaustive
def test_every_kernel_has_uniform_barriers_and_fits_the_guaranteed_workgroup_memory():
    device, with_barriers = Traced(), 0
    for stop in STOPS.values():
        stop(device)
    for function in device.built:
        if "workgroupBarrier" in (source := print_wgsl(function)):
            with_barriers += 1
            assert not divergent_barriers(source), function.name
            assert not divergent_barriers(print_wgsl(function, all_writable=True)), function.name
            assert workgroup_bytes(source) <= 16 << 10, function.name
    assert with_barriers > 100


@pytest.mark.parametrize(
    "before",
    [
        "if (local_index > 3u) { return; }\nif (true) {",
        "let a = shared0[0];\nif (a > 0) {",
        "var a: i32 = 0;\nif (local_index > 3u) {\n} else {\na = 1;\n}\nif (a > 0) {",
        "var a: u32 = 0u;\nloop {\nif (a > 9u) { break; }\na = a + local_index;",
    ],
)
def test_the_check_finds_divergent_barriers(before):
    source = f"var<workgroup> shared0: array<i32, 4>;\nlocal_index: u32) {{\n{before}\nworkgroupBarrier();\n}}\n}}\n"
    assert divergent_barriers(source) == ["workgroupBarrier();"]


@k.kernel(block=(8, 4))
def add_corner(out, counts, pitch):
    """Each thread adds the number of its workgroup's first, as often as shared memory says."""
    x, y = k.position()
    corner = k.shared(1, k.i32)
    with k.if_((x % 8 == 0) & (y % 4 == 0)):
        corner[0] = x // 8 + y // 4 + 1
    k.barrier()
    for _ in k.loop(0, corner[0]):
        k.barrier()
        out[y * pitch + x] = out[y * pitch + x] + corner[0]
    counts.atomic("add", 0, 1)


def test_threads_past_a_ragged_grid_reach_the_barriers_and_store_nothing(minimal_webgpu):
    out, counts = (ts.zeros(shape, "i4", device=minimal_webgpu) for shape in ((8, 24), (1,)))
    launch(add_corner, (19, 6), out, counts, 24)
    y, x = np.indices(out.shape)
    np.testing.assert_array_equal(out, np.where((x < 19) & (y < 6), (x // 8 + y // 4 + 1) ** 2, 0))
    assert counts.tolist() == [19 * 6]
    assert not divergent_barriers(
        print_wgsl(add_corner.trace(k.Variant((k.i32, k.i32, int), (), k.i32), WEBGPU))
    )


def test_shuffles_in_a_warp_are_valid_wgsl_and_need_no_barrier():
    def exchange(x):
        lane, value = k.position()[0], x[k.position()[0]]
        count = k.subgroup.ballot(value > 0) + k.subgroup.shuffle(lane, k.constant(3, k.i32))
        x[lane] = k.subgroup.sum(value) + k.subgroup.inclusive_scan(value) + count

    variant, adapter = k.Variant((k.f32,), (), k.i32), required("webgpu").adapter
    source = print_wgsl(k.kernel(subgroup=True)(exchange).trace(variant, WEBGPU._replace(has_warps=True)))
    assert "workgroupBarrier" not in source
    if "subgroup" not in adapter.features:
        pytest.skip("this adapter has no subgroups")
    adapter.request_device_sync(required_features=["subgroup"]).create_shader_module(code=source)
