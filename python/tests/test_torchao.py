"""The same bytes as torchao, and its tensors in both directions."""

import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

import microscale as ms

ELEMENTS = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6-e2m3": "fp6_e2m3",
    "mxfp6-e3m2": "fp6_e3m2",
    "mxfp8-e4m3": torch.float8_e4m3fn,
    "mxfp8-e5m2": torch.float8_e5m2,
}


@pytest.mark.parametrize("rule", ["floor", "even", "ceil", "rceil"])
@pytest.mark.parametrize("format", ELEMENTS)
def test_the_same_rule_gives_the_same_bytes(format, rule):
    values = torch.randn(40, 128).bfloat16()
    theirs = MXTensor.to_mx(values, ELEMENTS[format], 32, ScaleCalculationMode[rule.upper()])
    ours = ms.quantize(values, format, scale_rule=rule)
    assert ms.MxTensor.from_torchao(theirs) == ours
    assert torch.equal(ours.to_torchao().qdata.view(torch.uint8), theirs.qdata.view(torch.uint8))
    assert torch.equal(ours.to_torchao().dequantize(), ours.dequantize(torch.bfloat16))


def test_swizzled_transposed_and_stacked_tensors_keep_their_values():
    matrix, stack = torch.randn(130, 96), torch.randn(3, 128, 64)
    factors = stack.abs().amax((1, 2), keepdim=True) / 2688
    swizzled = [
        MXTensor.to_mx(matrix, torch.float4_e2m1fn_x2, is_swizzled_scales=True),
        NVFP4Tensor.to_nvfp4(
            matrix, per_tensor_scale=matrix.abs().max() / 2688, is_swizzled_scales=True
        ),
    ]
    for theirs in [
        *swizzled,
        *(entry.t() for entry in swizzled),
        MXTensor.to_mx(stack, torch.float8_e4m3fn, 16),
        NVFP4Tensor.to_nvfp4(matrix),
        NVFP4Tensor.to_nvfp4(stack, per_tensor_scale=factors),
    ]:
        ours, expected = ms.MxTensor.from_torchao(theirs), theirs.dequantize(torch.float32)
        assert torch.equal(ours.dequantize(torch.float32), expected)
        assert torch.equal(ours.to_torchao(torch.float32).dequantize(), expected)


def test_what_torchao_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="no mxint8"):
        ms.quantize(np.ones((2, 32)), "mxint8").to_torchao()
    with pytest.raises(ValueError, match="whole blocks"):
        ms.quantize(np.ones((2, 33))).to_torchao()
    with pytest.raises(TypeError, match="not Tensor"):
        ms.MxTensor.from_torchao(torch.ones(2, 32))
