"""Converting to and from torchao's `MXTensor` and `NVFP4Tensor`, which hold the same codes."""

import math
from typing import Any

import numpy as np
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.mx_formats.utils import from_blocked
from torchao.quantization.quantize_.common import KernelPreference

from .._measuring import formats
from .._tensor import MxTensor

_ELEMENTS = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6-e2m3": "fp6_e2m3",
    "mxfp6-e3m2": "fp6_e3m2",
    "mxfp8-e4m3": torch.float8_e4m3fn,
    "mxfp8-e5m2": torch.float8_e5m2,
}


def from_torchao(tensor: Any) -> MxTensor:
    if not isinstance(tensor, MXTensor | NVFP4Tensor):
        raise TypeError(f"expected an MXTensor or an NVFP4Tensor, not {type(tensor).__name__}")
    codes, scales = tensor.qdata.view(torch.uint8).cpu(), tensor.scale.view(torch.uint8).cpu()
    is_transposed = codes.ndim > 1 and codes.stride(-2) < codes.stride(-1)
    if is_transposed:
        codes, scales = codes.mT, scales.mT

    if isinstance(tensor, NVFP4Tensor):
        name, factors = "nvfp4", tensor.per_tensor_scale
    else:
        name, factors = next(key for key in _ELEMENTS if _ELEMENTS[key] == tensor.elem_dtype), None
    *leading, row_bytes = codes.shape
    row_len = row_bytes * 2 if name.endswith("fp4") else row_bytes
    if tensor.is_swizzled_scales:
        scales = from_blocked(scales, math.prod(leading), row_len // tensor.block_size)
    packed = MxTensor.from_planes(
        f"{name}-b{tensor.block_size}",
        [*leading, row_len],
        _rebit(codes.numpy(), 6, 8) if "fp6" in name else codes,
        scales,
        factors=1.0 if factors is None else factors.detach().flatten().tolist(),
    )
    return packed.T if is_transposed else packed


def to_torchao(tensor: MxTensor, dtype_name: str) -> Any:
    if tensor.ndim == 2 and tensor.axis == 0:
        return to_torchao(tensor.T, dtype_name).t()
    name, block_len = tensor.format.partition("-b")[0], formats(tensor.format)["block_len"]
    if tensor.axis != tensor.ndim - 1 or tensor.shape[-1] % block_len:
        raise ValueError(f"torchao needs whole blocks along the last axis, which {tensor} lacks")
    codes = torch.tensor(_rebit(tensor.elements, 8, 6) if "fp6" in name else tensor.elements)
    scales, dtype = torch.tensor(tensor.scales), getattr(torch, dtype_name)

    if name == "nvfp4":
        factors = torch.tensor(tensor.factors)
        if tensor.ndim not in ([2, 3] if len(factors) == 1 else [3]):
            raise ValueError(
                f"torchao takes a matrix or a stack with one global scale factor each, not {tensor}"
            )
        factors = factors[0] if len(factors) == 1 else factors.view(-1, 1, 1)
        return NVFP4Tensor(codes, scales.view(torch.float8_e4m3fn), block_len, dtype, factors)
    if name not in _ELEMENTS:
        raise ValueError(f"torchao has no {name}")
    return MXTensor(
        codes.view(_ELEMENTS[name]) if "fp8" in name else codes,
        scales.view(torch.float8_e8m0fnu),
        _ELEMENTS[name],
        block_len,
        dtype,
        KernelPreference.EMULATED,
        act_quant_kwargs=None,
        is_swizzled_scales=False,
    )


def _rebit(codes: np.ndarray, old_bits: int, new_bits: int) -> np.ndarray:
    """The same stream, with another number of its bits in each byte: torchao does not pack FP6."""
    bits = np.unpackbits(codes[..., None], axis=-1, count=old_bits, bitorder="little")
    bits = bits.reshape(*codes.shape[:-1], -1, new_bits)
    return np.packbits(bits, axis=-1, bitorder="little")[..., 0]
