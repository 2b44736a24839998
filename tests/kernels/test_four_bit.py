import random

import pytest
import torch

from samestep.kernels import four_bit
from samestep.kernels.four_bit import PackedLinear, Packing, as_quantized, pack

import quantized


def test_any_matrix_gets_the_values_of_bitsandbytes(monkeypatch):
    monkeypatch.setattr(four_bit, "_CHUNK", 1024)
    draw = random.Random(0)
    for shape in [(576, 576), (1, 2), *((draw.randint(1, 70), 2 * draw.randint(1, 70)) for _ in range(20))]:
        dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16])
        weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype).float()
        weight[-1] = 0  # a block of zeros has a scale of zero
        packing = Packing("nf4", dtype, shape)
        assert len(pack(weight, packing)) == packing.nbytes
        assert torch.equal(as_quantized(weight, packing), quantized.nf4(weight))
        assert torch.equal(as_quantized(weight.T, packing._replace(transposed=True)), quantized.nf4(weight).T)


def test_an_odd_number_of_elements_is_padded():
    weight = torch.linspace(-1, 1, 105).view(7, 15)
    padded = torch.cat([weight.flatten(), torch.zeros(1)])
    assert torch.equal(
        as_quantized(weight, Packing("nf4", torch.float32, (7, 15))).flatten(), quantized.nf4(padded)[:-1]
    )


def test_mxfp4_values_are_repacked_exactly():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(256, (2, 8, 3, 16), dtype=torch.uint8)
    for row in range(8):  # so that each code is the largest of some block
        blocks[0, row] = (blocks[0, row] & 0x88) | ((blocks[0, row] & 7) % (row + 1))
    weight = convert_moe_packed_tensors(blocks, torch.randint(100, 140, (2, 8, 3)), dtype=torch.float32)
    assert torch.equal(as_quantized(weight, Packing("mxfp4", torch.float8_e8m0fnu, (2, 8, 96), True)), weight)


@pytest.mark.parametrize("compiled", [False, True])
def test_only_the_packed_weight_is_saved_for_the_backward_pass(compiled, fresh_compiler):
    packing, weight, hidden = Packing("nf4", torch.float32, (48, 32)), torch.randn(48, 32), torch.randn(5, 32)
    packed, saved = pack(weight, packing), []

    def layer(hidden):
        return PackedLinear.apply(hidden, packed, packing)

    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        layer = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
        output = layer(hidden.requires_grad_())
    output.sum().backward()
    assert [tensor.dtype for tensor in saved] == [torch.uint8]
    torch.testing.assert_close(hidden.grad, quantized.nf4(weight).sum(0).expand(5, 32))
