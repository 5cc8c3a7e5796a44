"""The assembler that is chosen for Hopper must get right the attention tiles that ptxas 12.8 does not."""

import numpy as np
import pytest

import tensight as ts
from support.offline import CompileForCuda
from support.sass import broken_descriptors, disassemble


def test_the_check_tells_a_lost_address_from_a_widened_one():
    carry = "UIADD3.X UR5, UR10, -0x3ffffff0, URZ, UP0, !UPT"
    assert broken_descriptors(f"/*6430*/ {carry} ;") == [carry]
    assert not broken_descriptors(f"/*6430*/ UMOV UR10, URZ ;\n/*6440*/ {carry} ;")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("keys", "head", "value_head"), [(40, 40, 40), (40, 80, 80), (70, 64, 32)])
def test_every_tile_in_shared_memory_keeps_its_address(keys, head, value_head):
    pytest.importorskip("cupy")
    pytest.importorskip("triton")
    device, shapes = CompileForCuda(90), [(37, head), (keys, head), (keys, value_head)]
    ts.attention(*(ts.asarray(np.zeros((300, *shape), "f4"), device=device) for shape in shapes))
    (listing,) = (
        disassemble(cubin.image) for cubin in device.built if cubin.name == "attention_tensor_cores"
    )
    assert "HGMMA" in listing
    assert not broken_descriptors(listing)
