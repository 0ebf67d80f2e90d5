"""The operators `torch.ops.microscale.*`, with their fake, autograd and vmap rules.

They run `_device`'s kernels where those serve, and else the library's own on the host.
"""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _quantizing
from .._arrays import lend, like
from .._rows import Rows
from .._tensor import MxTensor, inner_of
from . import _device
from ._planes import Planes, lend_planes, tensor_of

_library = torch.library.Library("microscale", "DEF")
_PLANES = "Tensor elements, Tensor scales, Tensor factors, str format, SymInt length"
ops = torch.ops.microscale


def is_eager(x: Tensor) -> bool:
    """Whether nothing traces or differentiates it, so that it needs no operator."""
    return is_untraced(x) and not (x.requires_grad and torch.is_grad_enabled())


def is_untraced(x: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(x) in (Tensor, torch.nn.Parameter)
        and not x.is_meta
        and not (torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())
        and not (_is_transformed() or torch._C._is_tracing())
    )


def _signed(number: int) -> int:
    return number - (number >> 63 << 64)


def _fake_quantize(
    values: Tensor,
    amax: Tensor | None,
    seed: Tensor | None,
    scales: Tensor | None,
    format: str,
    axis: int,
    scale_rule: str | None,
    rounding: str,
    position: int,
    overflow: str,
    factor: float,
    divides: bool = False,
) -> Tensor:
    """`amax` is one number, or one for each index of the first axis. If it `divides`, a matrix is
    decoded as from compressed-tensors, which differs in a last bit."""
    if _is_for_kernels(values, axis, scales, overflow, factor):
        codec = _device.codec_of(format, scale_rule, rounding)
        return _device.quantize(values, codec, axis, amax, seed, position, divides=divides)[0]

    def rounded(part: Tensor, axis: int, amax: float | None, position: int) -> Tensor:
        tensor = _quantizing.quantize(
            part.cpu(), format, axis=axis, scale_rule=scale_rule, rounding=rounding,
            seed=0 if seed is None else int(seed) % 2**64, position=position % 2**64,
            overflow=overflow, tensor_amax=amax, scales=scales, factor=factor,
        )  # fmt: skip
        if divides:
            tensor = Rows.of([tensor]).dividing().as_tensor(tensor.shape, tensor.axis)
        dtype = values.dtype if values.dtype.itemsize > 1 else torch.float32
        decoded: Tensor = tensor.dequantize(dtype).to(values.device, values.dtype)
        return decoded.contiguous()

    if amax is None or amax.ndim == 0:
        return rounded(values, axis, None if amax is None else float(amax), position)
    length, block_len = values.shape[axis], _device.codec_of(format).block_len
    step = values[0].numel() // length * math.ceil(length / block_len) * block_len
    axis = axis % values.ndim - 1
    each = enumerate(zip(values, amax.tolist(), strict=True))
    return torch.stack([rounded(part, axis, top, position + at * step) for at, (part, top) in each])


def _is_for_kernels(
    values: Tensor, axis: int, scales: object, overflow: str, factor: float
) -> bool:
    return (
        _device.takes(values, values.dtype)
        and -values.ndim <= axis < values.ndim
        and (scales is None, overflow, factor) == (True, "saturate", 1.0)
    )


def _dequantize(*arguments: Any) -> Tensor:
    planes, dtype = Planes(*arguments[:-1]), arguments[-1]
    if _device.takes(planes.scales, dtype):
        codec = _device.codec_of(planes.format)
        return _device.dequantize(*planes[:3], codec, planes.length, dtype)  # type: ignore[call-arg]
    values: Tensor = tensor_of(planes).dequantize(dtype)
    return values.to(planes.scales.device)


def _linear(x: Tensor, *planes: Any) -> Tensor:
    """The weights stay packed on a GPU too, but are decoded for each product."""
    if planes[0].is_cpu:
        return product_on_host(x, tensor_of(Planes(*planes)))
    return torch.nn.functional.linear(x, _dequantize(*planes, x.dtype))


def product_on_host(x: Tensor, weights: MxTensor) -> Tensor:
    product: Tensor = like(x, inner_of(weights).linear(lend(x), torch.get_num_threads()))
    return product


def _shape_of_rounded(values: Tensor, *arguments: Any) -> Tensor:
    format, axis, scale_rule, rounding = arguments[3:7]
    _device.codec_of(format, scale_rule, rounding)
    if not -values.ndim <= axis < values.ndim:
        raise ValueError(f"shape {tuple(values.shape)} has no axis {axis}")
    return values.new_empty(values.shape)


def _shape_of_product(x: Tensor, *arguments: Any) -> Tensor:
    planes = Planes(*arguments)
    torch._check_value(
        x.shape[-1] == planes.length, lambda: f"the weights take {planes.length} inputs"
    )
    return x.new_empty(*x.shape[:-1], planes.scales.shape[0])


def _one_by_one(operator: Any, info: Any, dims: Any, *arguments: Any) -> tuple[Tensor, int]:
    """Each of a batch has its own global scale, and its own seed if that is batched too."""

    def of(index: int) -> list[Any]:
        pairs = zip(arguments, dims, strict=True)
        return [each if dim is None else each.select(dim, index) for each, dim in pairs]

    return torch.stack([operator(*of(index)) for index in range(info.batch_size)]), 0


def _batched_linear(info: Any, dims: Any, x: Tensor, *planes: Any) -> tuple[Tensor, int]:
    if any(dim is not None for dim in dims[1:]):
        return _one_by_one(ops.linear, info, dims, x, *planes)
    return ops.linear(x.movedim(dims[0], 0), *planes), 0


def _define(schema: str, run: Any, fake: Any, batched: Any = None) -> Any:
    name = schema.partition("(")[0]
    _library.define(f"{schema} -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, run, "CompositeExplicitAutograd")
    operator = getattr(ops, name).default
    torch.library.register_fake(operator, fake, lib=_library)
    torch.library.register_vmap(operator, batched or partial(_one_by_one, operator), lib=_library)
    return operator


def _with_gradient(operator: Any, gradient_of: Callable[..., Tensor], keeps: int) -> Any:
    """Gives an operator a gradient for its first argument, from `keeps` more of its arguments."""

    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.kept, ctx.others = inputs[1 : 1 + keeps], len(inputs) - 1

    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient_of(gradient, *ctx.kept), *[None] * ctx.others

    torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=_library)
    return operator


dequantize = _define(
    f"dequantize({_PLANES}, ScalarType dtype)",
    _dequantize,
    lambda _, scales, __, ___, length, dtype: scales.new_empty(
        scales.shape[0], length, dtype=dtype
    ),
)
_product = _with_gradient(
    _define(f"linear(Tensor x, {_PLANES})", _linear, _shape_of_product, _batched_linear),
    lambda gradient, *planes: gradient @ dequantize(*planes, gradient.dtype).to(gradient.device),
    keeps=5,
)
_rounded = _with_gradient(
    _define(
        "fake_quantize(Tensor values, Tensor? amax, Tensor? seed, Tensor? scales, str format, "
        "int axis, str? scale_rule, str rounding, SymInt position, str overflow, float factor, "
        "bool divides=False)",
        _fake_quantize,
        _shape_of_rounded,
    ),
    lambda gradient: gradient,
    keeps=0,
)


def _is_transformed() -> bool:
    """`torch.func` and forward mode know no operator's gradient, so a term of zeros carries it."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def linear(x: Tensor, *planes: Any) -> Tensor:
    if not _is_transformed():
        return _product(x, *planes)
    return _product(x.detach(), *planes) - (x.detach() - x) @ dequantize(*planes, x.dtype).T


def _straight_through(values: Tensor, *options: Any) -> Tensor:
    if not _is_transformed():
        return _rounded(values, *options)
    return _rounded(values.detach(), *options) - (values.detach() - values)


class _EagerStraightThrough(torch.autograd.Function):
    """The operator's dispatch would take longer than rounding a small tensor."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> Tensor:
        return _fake_quantize(*inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(context.needs_input_grad) - 1)


@torch.compiler.assume_constant_result
def _lend(weights: MxTensor) -> bool:
    """`torch.compile` runs this as it traces."""
    if weights.ndim != 2:
        raise ValueError(f"a product takes a matrix, not {weights}")
    weights._lent = weights._lent or lend_planes(weights)
    return True


def product(x: Tensor, weights: MxTensor) -> Tensor:
    if is_eager(x):
        return product_on_host(x, weights)
    _lend(weights)
    return linear(x, *weights._lent[0])


def _as_tensors(
    values: Tensor, rounding: str, seed: int | None, amax: float | Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The amax and the seed, which a trace must not take for constants if they are not."""
    if isinstance(amax, Tensor):
        amax = amax.detach()
    elif amax is not None:
        if not 0 <= amax < math.inf:
            raise ValueError(f"tensor_amax must be finite and not negative, but is {amax}")
        amax = torch.full((), amax, dtype=torch.float32, device=values.device)
    if rounding != "stochastic":
        return amax, None
    if seed is None:
        return amax, torch.randint(1 << 62, (), device=values.device)
    if not isinstance(seed, Integral) or not 0 <= seed < 1 << 64:
        raise ValueError(f"seed must be an integer of 64 bits, and cannot be {seed!r}")
    return amax, torch.full((), _signed(int(seed)), dtype=torch.int64, device=values.device)


def fake_quantize(
    values: Tensor,
    format: str,
    axis: int = -1,
    scale_rule: str | None = None,
    rounding: str = "ties-to-even",
    seed: int | None = None,
    position: int = 0,
    overflow: str = "saturate",
    tensor_amax: float | Tensor | None = None,
    scales: Any = None,
    factor: float = 1.0,
    divides: bool = False,
) -> Tensor:
    amax, drawn = _as_tensors(values, rounding, seed, tensor_amax)
    if scales is not None and not isinstance(scales, Tensor):
        scales = torch.tensor(scales)
    options = format, axis, scale_rule, rounding, _signed(position), overflow, factor, divides
    run: Any = _straight_through
    if is_untraced(values):
        run = _EagerStraightThrough.apply if values.requires_grad else _fake_quantize
    rounded: Tensor = run(values, amax, drawn, scales, *options)
    return rounded


def quantize_on_device(
    values: Tensor,
    format: str,
    axis: int,
    scale_rule: str | None,
    rounding: str,
    seed: int,
    position: int,
    tensor_amax: float | None,
) -> MxTensor | None:
    """Only the planes cross to the host. `None` where the kernels do not serve."""
    if not _is_for_kernels(values, axis, None, "saturate", 1.0):
        return None
    codec = _device.codec_of(format, scale_rule, rounding)
    drawn = _as_tensors(values, rounding, seed, tensor_amax)
    elements, scales, *factors = _device.quantize(
        values.detach(), codec, axis, *drawn, _signed(position), packs=True
    )
    factor = float(factors[0]) if factors else 1.0
    return MxTensor.from_planes(format, values.shape, elements, scales, axis=axis, factors=factor)
