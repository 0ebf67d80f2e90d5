"""`quantize` and `fake_quantize`: round-to-nearest quantization of one dense array."""

from typing import Any, TypeVar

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
    seed: int = 0,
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
        seed: Of stochastic rounding.
        position: Where the values stand in a larger whole, whose pieces then draw their own noise.
        overflow: What values beyond the range of their block become: `saturate`, or `non-finite`.
        tensor_amax: The magnitude that NVFP4's global scale is chosen for, instead of the largest.
        scales: A `uint8` code for each block, as `MxTensor.scales` has them, in place of a rule.
            `encode` makes them of floats, with `e8m0`, or with `e4m3` or `e5m3` for NVFP4.
        factor: NVFP4's global scale, which multiplies the given `scales`.
    """
    rare = None
    if scales is not None or position or overflow != "saturate" or factor != 1.0:
        _check_given(scales, factor, scale_rule, tensor_amax)
        check_counts(position=position)
        rare = RareOptions(overflow, position, None if scales is None else lend(scales), factor)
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
    seed: int = 0,
    position: int = 0,
    overflow: str = "saturate",
    tensor_amax: float | None = None,
    scales: Array | None = None,
    factor: float = 1.0,
) -> _Values:
    """The values that `quantize` would keep, in the same kind of array, dtype and device.

    Gradients of a torch tensor pass straight through, for quantization-aware training.

    >>> weight = torch.tensor([12.0, -3.1], requires_grad=True)
    >>> rounded = ms.fake_quantize(weight, "mxfp4")
    >>> rounded.square().sum().backward()
    >>> rounded.tolist(), weight.grad.tolist()
    ([12.0, -3.0], [24.0, -6.0])
    """

    def round_trip(values: Any) -> Any:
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
        return _dequantize_like(tensor, values)

    if not is_torch(values):
        return round_trip(values)
    from .torch._gradients import StraightThrough

    return StraightThrough.apply(values, round_trip)


def _check_given(
    scales: Array | None, factor: float, scale_rule: str | None, tensor_amax: float | None
) -> None:
    if scales is None and factor != 1.0:
        raise ValueError("factor needs given scales; without them, set tensor_amax instead")
    if scales is not None and (scale_rule is not None or tensor_amax is not None):
        raise ValueError("given scales take no scale_rule and no tensor_amax")


def _dequantize_like(tensor: MxTensor, values: Any) -> Any:
    wide_type = wide_type_of(values)
    if is_torch(values) and values.dtype.itemsize > 1:
        return tensor.dequantize(values.dtype).to(values.device)
    # Outside numpy's own arrays, bfloat16 would need ml_dtypes on the way.
    if wide_type == "bfloat16" and not isinstance(values, np.ndarray):
        wide_type = "float32"
    return like(values, tensor.dequantize(wide_type))
