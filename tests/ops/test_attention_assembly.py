"""Attention's tiles must avoid the shapes that the installed Triton's assembler gets wrong on Hopper."""

import numpy as np
import pytest

import tensight as ts
from support.offline import CompileForCuda
from support.sass import broken_descriptors, disassemble


def test_the_check_tells_a_lost_address_from_a_reused_register():
    add = "/*6420*/ UIADD3 UR4, UP0, UR10, 0x20, URZ ;\n"
    carry = "UIADD3.X UR5, UR10, -0x3ffffff0, URZ, UP0, !UPT"
    assert broken_descriptors(f"{add}/*6430*/ {carry} ;") == [carry]
    assert not broken_descriptors(f"{add}/*6430*/ UMOV UR10, URZ ;\n/*6440*/ {carry} ;")


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize(("head", "value_head"), [(40, 40), (80, 80), (32, 16), (64, 64)])
@pytest.mark.parametrize(("queries", "keys"), [(37, 40), (65, 65)])
def test_every_tile_in_shared_memory_keeps_its_address(queries, keys, head, value_head, dtype):
    pytest.importorskip("cupy")
    pytest.importorskip("triton")
    device, shapes = CompileForCuda(90), [(queries, head), (keys, head), (keys, value_head)]
    ts.attention(*(ts.asarray(np.zeros((300, *shape), dtype), device=device) for shape in shapes))
    (listing,) = (
        disassemble(cubin.image) for cubin in device.built if cubin.name == "attention_tensor_cores"
    )
    assert "HGMMA" in listing
    assert not broken_descriptors(listing)
