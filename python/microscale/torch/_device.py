"""Quantizing on a tensor's own GPU: the formats' constants, and the launches of `_kernels`."""

import functools
import math
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._measuring import formats

#: The values of one program, and the warps that share them.
_TILE_LEN, _WARPS = 2048, 4
#: The largest element times the largest block scale of NVFP4.
NVFP4_RANGE = 6 * 448
_DTYPES = torch.float32, torch.bfloat16, torch.float16


@dataclass(frozen=True)
class NumberType:
    bits: int
    mantissa_bits: int
    min_exponent: int
    max_exponent: int
    max: float
    max_code: int
    #: Past all codes for an unsigned type.
    sign_bit: int
    is_integer: bool
    has_nan: bool
    has_infinity: bool

    @staticmethod
    def named(name: str) -> "NumberType":
        facts: Any = next(each for each in formats()["types"] if each["name"] == name)
        mantissa_bits, lowest, highest = (
            math.frexp(value)[1] - 1
            for value in [1 / facts["epsilon"], facts["min_normal"], facts["max"]]
        )
        return NumberType(
            bits=facts["bits"],
            mantissa_bits=mantissa_bits,
            min_exponent=lowest,
            max_exponent=highest,
            max=facts["max"],
            max_code=int(_native.encode(np.array([facts["max"]]), name)[0]),
            sign_bit=1 << (facts["bits"] - (name not in ["e8m0", "e5m3"])),
            is_integer=name == "int8",
            has_nan=facts["has_nan"],
            has_infinity=facts["has_infinity"],
        )


@dataclass(frozen=True)
class Codec:
    format: str
    element: NumberType
    scale: NumberType
    block_len: int
    is_mx: bool
    rounding: str
    searches: bool
    #: The mantissa bits of a block's largest magnitude from which an MX scale doubles.
    threshold: int
    #: The fewest codes that fill whole bytes, and those bytes.
    run_len: int
    run_bytes: int


@functools.cache
def codec_of(format: str, scale_rule: str | None = None, rounding: str = "ties-to-even") -> Codec:
    """Refuses what the scalar codec refuses."""
    format = _native.quantize(np.zeros(1), format, 0, scale_rule, rounding, 0, None, None).format
    facts: Any = formats(format)
    element, rule = NumberType.named(facts["element"]), (scale_rule or "floor").lower()
    one = 1 << 23
    even = one - (one >> element.mantissa_bits + 1)
    thresholds = {
        "even": even,
        "ceil": 1,
        "rceil": int((element.max / 2**element.max_exponent - 1) * one) + 1,
        "ocp-1.1": one * 13 // 16 + 1 if facts["element"] == "e4m3" else even,
    }
    run_len = 8 // math.gcd(8, element.bits)
    return Codec(
        format=format,
        element=element,
        scale=NumberType.named(facts["scale"]),
        block_len=facts["block_len"],
        is_mx=facts["scale"] == "e8m0",
        rounding=rounding,
        searches=rule == "mse",
        threshold=thresholds.get(rule, one),
        run_len=run_len,
        run_bytes=run_len * element.bits // 8,
    )


@dataclass(frozen=True)
class Launch:
    block_len: int
    halvings: int
    #: The blocks of one program.
    tile: int
    #: Whether blocks follow each other in memory, with no padding.
    is_flat: bool
    #: Whether blocks run along another axis than the last.
    is_by_columns: bool
    #: Whether there are several global scales.
    has_factors: bool
    #: Whether rounded values are decoded by dividing by the inverse of the global scale.
    divides: bool


@functools.cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def takes(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether the kernels serve a tensor's device, and values of this type."""
    return tensor.is_cuda and dtype in _DTYPES and tensor.numel() > 0 and _has_triton()


def _run(name: str, programs: int, first: Tensor, *others: Any) -> None:
    from . import _kernels

    # The kernels do bfloat16's rounding themselves.
    arguments = (
        each.view(torch.int16) if getattr(each, "dtype", None) is torch.bfloat16 else each
        for each in [first, *others]
    )
    with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
        getattr(_kernels, name)[(programs,)](*arguments, num_warps=_WARPS, enable_fp_fusion=False)


def _launch(
    codec: Codec, length: int, inner: int, factors: Tensor | None, divides: bool = False
) -> Launch:
    block_len = codec.block_len
    return Launch(
        block_len=block_len,
        halvings=block_len.bit_length() - 1,
        tile=_TILE_LEN // block_len,
        is_flat=inner == 1 and length % block_len == 0,
        is_by_columns=inner > 1,
        has_factors=factors is not None and len(factors) > 1,
        divides=divides,
    )


def global_scales(codec: Codec, values: Tensor, amax: Tensor | None) -> Tensor:
    """The scalar codec's, for each `amax`, or else for the largest finite value."""
    if codec.format != "nvfp4":
        return values.new_ones(1, dtype=torch.float32)
    if amax is None:
        bits, count = values.new_zeros(1, dtype=torch.int32), values.numel()
        _run("finite_amax", -(-count // (8 * _TILE_LEN)), values, bits, count, 8 * _TILE_LEN)
        amax = bits.view(torch.float32)
    amax = amax.to(values.device, torch.float32).flatten()
    # torch would multiply by the reciprocal of a number that is no tensor.
    quotient = amax / torch.full_like(amax, NVFP4_RANGE)
    return quotient.clamp_(min=torch.finfo().tiny).masked_fill_(amax == 0, 1)


def quantize(
    values: Tensor,
    codec: Codec,
    axis: int,
    amax: Tensor | None,
    seed: Tensor | None,
    position: int,
    *,
    packs: bool = False,
    divides: bool = False,
) -> list[Tensor]:
    """The elements, the scales and the global scales; or unless it `packs`, the rounded values."""
    values, axis = values.contiguous(), axis % values.ndim
    length, inner = values.shape[axis], math.prod(values.shape[axis + 1 :])
    blocks = values.numel() // length * -(-length // codec.block_len)
    factors = None if codec.is_mx else global_scales(codec, values, amax)
    launch = _launch(codec, length, inner, factors, divides)
    if packs:
        lens = [blocks * codec.block_len * codec.element.bits // 8, blocks]
        out, scales = (values.new_empty(each, dtype=torch.uint8) for each in lens)
    else:
        out, scales = torch.empty_like(values), None
    seed = seed.to(values.device) if seed is not None and codec.rounding == "stochastic" else None
    sizes = blocks, blocks // (1 if factors is None else len(factors)), position, length, inner
    programs = (
        -(-inner // launch.tile) * (blocks // inner) if inner > 1 else -(-blocks // launch.tile)
    )
    _run("quantize", programs, values, out, scales, factors, seed, *sizes, codec, launch)
    return [each for each in ([out, scales, factors] if packs else [out]) if each is not None]


def dequantize(
    elements: Tensor, scales: Tensor, factors: Tensor, codec: Codec, length: int, dtype: torch.dtype
) -> Tensor:
    out, blocks = scales.new_empty(len(scales), length, dtype=dtype), scales.numel()
    launch = _launch(codec, length, 1, factors)
    planes = (plane.contiguous() for plane in [elements, scales, factors])
    sizes = blocks, blocks // len(factors), length
    _run("dequantize", -(-blocks // launch.tile), *planes, out, *sizes, codec, launch)
    return out
