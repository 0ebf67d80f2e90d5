"""`quantize` and `fake_quantize`: round-to-nearest quantization of one dense array."""

import sys
from typing import Any, TypeVar, cast

import numpy as np

from . import _native
from ._arrays import Array, is_torch, lend, like, wide_type_of
from ._options import RareOptions, check_counts
from ._tensor import MxTensor

_Values = TypeVar("_Values")


def quantize(
    values: Array,
    format: str = "mxfp4",
    *,
    axis: int = -1,
    scale_rule: str | None = None,
    rounding: str = "ties-to-even",
    seed: int | None = None,
    position: int = 0,
    overflow: str = "saturate",
    tensor_amax: float | None = None,
    scales: Array | None = None,
    factor: float = 1.0,
) -> MxTensor:
    """Quantizes an array of floats, with the same bytes for any strides, processor and threads.

    Values on the CPU are not copied, and other Python threads run meanwhile. A NaN or an infinity
    makes its block NaN.

    >>> ms.quantize(np.float32([12, -3.1, 0.2]), "mxfp4").dequantize()
    array([12., -3.,  0.], dtype=float32)

    Args:
        values: Of numpy, torch or anything with DLPack, on any device.
        format: `mxfp4`, `mxfp6-e2m3`, `mxfp6-e3m2`, `mxfp8-e4m3`, `mxfp8-e5m2`, `mxint8`,
            `nvfp4` or `nvfp4-e5m3`. A suffix as in `mxfp4-b16` sets another block length.
        axis: The axis that blocks run along: the one that a product will contract.
        scale_rule: `floor`, `even`, `ceil`, `rceil`, `mse` or `ocp-1.1`.
            The default is `floor`, and for NVFP4 ModelOpt's formula. `mse` is a scale search.
        rounding: `ties-to-even`, `ties-away`, `ties-toward-zero`, `toward-zero`, `up`, `down` or
            `stochastic`.
        seed: Of stochastic rounding. By default torch's generator draws one for a torch tensor,
            and it is 0 for any other array.
        position: Where the values stand in a larger whole, whose pieces then draw their own noise.
        overflow: What values beyond the range of their block become: `saturate`, or `non-finite`.
        tensor_amax: The magnitude that NVFP4's global scale is chosen for, instead of the largest.
        scales: A `uint8` code for each block, as `MxTensor.scales` has them, in place of a rule.
            `encode` makes them of floats, with `e8m0`, or with `e4m3` or `e5m3` for NVFP4.
        factor: NVFP4's global scale, which multiplies the given `scales`.
    """
    if seed is None:
        is_drawn = rounding == "stochastic" and is_torch(values)
        seed = (
            int(sys.modules["torch"].randint(1 << 62, (), device=values.device)) if is_drawn else 0
        )
    rare = None
    if scales is not None or position or overflow != "saturate" or factor != 1.0:
        _check_given(scales, factor, scale_rule, tensor_amax)
        check_counts(position=position)
        rare = RareOptions(overflow, position, None if scales is None else lend(scales), factor)
    if getattr(values, "is_cuda", False) and (scales is None and overflow == "saturate"):
        from .torch._operators import quantize_on_device

        options = format, axis, scale_rule, rounding, seed, position, tensor_amax
        if (tensor := quantize_on_device(values, *options)) is not None:
            return tensor
    return MxTensor(
        _native.quantize(lend(values), format, axis, scale_rule, rounding, seed, tensor_amax, rare)
    )


def fake_quantize(
    values: _Values,
    format: str = "mxfp4",
    *,
    axis: int = -1,
    scale_rule: str | None = None,
    rounding: str = "ties-to-even",
    seed: int | None = None,
    position: int = 0,
    overflow: str = "saturate",
    tensor_amax: float | Array | None = None,
    scales: Array | None = None,
    factor: float = 1.0,
) -> _Values:
    """The values that `quantize` would keep, in the same kind of array, dtype and device.

    For a torch tensor it is an operator, whose gradients pass straight through. `tensor_amax` may
    then be a tensor too: one number, or one for each matrix of a stack.

    >>> weight = torch.tensor([12.0, -3.1], requires_grad=True)
    >>> rounded = ms.fake_quantize(weight, "mxfp4")
    >>> rounded.square().sum().backward()
    >>> rounded.tolist(), weight.grad.tolist()
    ([12.0, -3.0], [24.0, -6.0])
    """

    if is_torch(values):
        from .torch import _operators

        check_counts(position=position)
        options = format, axis, scale_rule, rounding, seed, position, overflow, tensor_amax
        return cast(_Values, _operators.fake_quantize(values, *options, scales, factor))
    tensor = quantize(
        values,
        format,
        axis=axis,
        scale_rule=scale_rule,
        rounding=rounding,
        seed=seed,
        position=position,
        overflow=overflow,
        tensor_amax=tensor_amax,
        scales=scales,
        factor=factor,
    )
    return cast(_Values, _dequantize_like(tensor, values))


def _check_given(
    scales: Array | None, factor: float, scale_rule: str | None, tensor_amax: float | None
) -> None:
    if scales is None and factor != 1.0:
        raise ValueError("factor needs given scales; without them, set tensor_amax instead")
    if scales is not None and (scale_rule is not None or tensor_amax is not None):
        raise ValueError("given scales take no scale_rule and no tensor_amax")


def _dequantize_like(tensor: MxTensor, values: Any) -> Any:
    wide_type = wide_type_of(values)
    # Outside numpy's own arrays, bfloat16 would need ml_dtypes on the way.
    if wide_type == "bfloat16" and not isinstance(values, np.ndarray):
        wide_type = "float32"
    return like(values, tensor.dequantize(wide_type))
