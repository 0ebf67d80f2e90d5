"""`pack`: making a torch model compute straight from quantized weights, on the CPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from .._arrays import as_dtype, name_of
from .._options import Formats, Globs, flags, patterns
from .._quantizing import quantize
from .._rows import Rows
from .._tensor import MxTensor, inner_of
from ._modules import choose, substitute
from ._weight import Weight, aten

_Model = TypeVar("_Model", bound=nn.Module)


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    tensor: MxTensor

    def multiply(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        if axis == self.tensor.axis:
            return self.tensor.linear(x.detach())
        return x @ (self.dense(x.dtype) if axis == 0 else self.dense(x.dtype).T)

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        return self.tensor.dequantize(dtype)


class PackedWeight(Weight):
    """A quantized weight. It stays so as an embedding, and while transformers fuses experts."""

    @staticmethod
    def of(matrices: Sequence[MxTensor], shape: Sequence[int], dtype: torch.dtype) -> Weight:
        return PackedWeight(
            [PackedMatrix(matrix) for matrix in matrices], shape, dtype, torch.device("cpu")
        )

    def tensors(self) -> list[MxTensor]:
        return [
            matrix.tensor.T if self.is_transposed else matrix.tensor for matrix in self.matrices
        ]


def _embedding(weight: PackedWeight, tokens: torch.Tensor, *options: Any) -> Any:
    (table,) = weight.tensors()
    if table.axis != 1:
        return NotImplemented
    if tokens.numel() and not 0 <= tokens.min() <= tokens.max() < len(weight):
        raise IndexError(f"a token id is outside the embedding's {len(weight)} rows")
    rows = inner_of(table).gather(tokens.flatten().tolist(), name_of(weight.dtype))
    return as_dtype(rows, weight.dtype).view(*tokens.shape, weight.shape[1])


def _stack(weights: list[Any], axis: int = 0) -> Any:
    first = weights[0]
    if axis != 0 or not all(
        isinstance(weight, PackedWeight) and weight.shape == first.shape[-2:] for weight in weights
    ):
        return NotImplemented
    return PackedWeight.of(
        [weight.tensors()[0] for weight in weights], [len(weights), *first.shape], first.dtype
    )


def _cat(weights: list[Any], axis: int = 0) -> Any:
    """Matrices side by side along their outputs keep their rows."""
    if not all(
        isinstance(weight, PackedWeight) and weight.shape[:-2] == weights[0].shape[:-2]
        for weight in weights
    ):
        return NotImplemented
    outputs = axis % weights[0].ndim - (weights[0].ndim - 2)
    joined = []
    for parts in zip(*(weight.tensors() for weight in weights), strict=True):
        kinds = {(part.format, part.axis, part.shape[part.axis]) for part in parts}
        if len(kinds) > 1 or parts[0].axis != 1 - outputs:
            return NotImplemented
        shape = list(parts[0].shape)
        shape[outputs] = sum(part.shape[outputs] for part in parts)
        joined.append(Rows.of(parts).as_tensor(shape, parts[0].axis))
    return PackedWeight.of(joined, [*weights[0].shape[:-2], *joined[0].shape], weights[0].dtype)


PackedWeight.handlers = Weight.handlers | {
    aten.embedding.default: _embedding,
    aten.stack.default: _stack,
    aten.cat.default: _cat,
}


class PackedLinear(nn.Linear):
    """What `pack` and `load` make of an `nn.Linear`.

    Its `weight` poses as a frozen tensor, and any use but a product gets a decoded copy, as a
    slice does. Gradients reach the layer's inputs and its bias.
    """

    @property
    def packed(self) -> MxTensor:
        """The weight, of shape `[out_features, in_features]`."""
        if not isinstance(self.weight, PackedWeight):
            raise ValueError("the layer's weight has been decoded or replaced")
        return self.weight.tensors()[0]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if not isinstance(weight, PackedWeight) or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        # Going by way of torch's dispatcher would take as long as the product.
        output = weight.tensors()[0].linear(input)
        return output if self.bias is None else output + self.bias

    def extra_repr(self) -> str:
        format = self.packed.format if isinstance(self.weight, PackedWeight) else None
        return f"{super().extra_repr()}, format={format}"


def pack(
    model: _Model,
    format: str | None = None,
    *,
    scale_rule: str | None = None,
    keep: Globs = (),
    set: Formats = (),
    tensors: Mapping[str, MxTensor] | None = None,
) -> _Model:
    """Swaps the linear layers and experts of a model on the CPU for packed ones, and returns it.

    They are those that `quantize_checkpoint` would round, with the same keywords. Or else they
    are exactly the parameters that `tensors` has others for, as from `calibrate`.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.ReLU())
    >>> microscale.torch.pack(model, "nvfp4")[0]
    PackedLinear(in_features=64, out_features=8, bias=True, format=nvfp4)
    >>> model(torch.ones(3, 64)).shape
    torch.Size([3, 8])
    """
    recipe = flags(format=format, scale_rule=scale_rule, set=patterns(set, keep))
    if tensors is None:
        tensors = _rounded(model, recipe)
    elif recipe:
        raise ValueError("tensors are packed as they are, with no format, rule or pattern")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    weights = {}
    for name, tensor in tensors.items():
        if name not in parameters:
            raise ValueError(f"the model has no parameter {name!r}")
        weights[id(parameters[name])] = _weight_for(name, parameters[name], tensor)
    with ExitStack() as undo:
        substitute(model, weights, undo)
        undo.pop_all()
    swap_layers(model)
    return model


def tensors_of(model: nn.Module) -> dict[str, MxTensor]:
    """The packed parameters of a model by their names, as `quantize_checkpoint` takes them.

    >>> microscale.torch.tensors_of(microscale.torch.pack(torch.nn.Linear(64, 8)))
    {'weight': MxTensor(format='mxfp4', shape=(8, 64), axis=1, nbytes=272)}
    """
    tensors = {}
    for name, weight in model.named_parameters():
        if isinstance(weight, PackedWeight):
            matrices = weight.tensors()
            axis = matrices[0].axis + weight.ndim - 2
            tensors[name] = Rows.of(matrices).as_tensor(weight.shape, axis)
    return tensors


def swap_layers(model: nn.Module) -> None:
    """A subclass of `nn.Linear` keeps its own `forward`, whose products are packed all the same."""
    for module in model.modules():
        is_packed = type(module) is nn.Linear and isinstance(module.weight, PackedWeight)
        if is_packed and module.weight.tensors()[0].axis == 1:
            module.__class__ = PackedLinear


def _rounded(model: nn.Module, recipe: list[str]) -> dict[str, MxTensor]:
    choices, amaxes = choose(model, recipe), defaultdict[int, float](float)
    for choice in choices:
        amaxes[choice.group] = max(amaxes[choice.group], _amax(choice.name, choice.parameter))
    return {
        choice.name: quantize(
            choice.parameter,
            choice.format,
            axis=choice.axis,
            scale_rule=choice.scale_rule,
            tensor_amax=amaxes[choice.group],
        )
        for choice in choices
    }


def _amax(name: str, parameter: nn.Parameter) -> float:
    if parameter.is_meta:
        raise ValueError(f"{name!r} has no values: it is on the meta device, or offloaded")
    amax = torch.stack(parameter.detach().aminmax()).abs().max()
    if not amax.isfinite():
        raise ValueError(f"{name!r} has values that are NaN or infinite")
    return float(amax)


def _weight_for(name: str, parameter: torch.Tensor, tensor: MxTensor) -> Weight:
    shape = tuple(inner_of(tensor).shape)
    if shape != parameter.shape or len(shape) not in (2, 3) or tensor.axis < len(shape) - 2:
        raise ValueError(f"{name!r} has shape {tuple(parameter.shape)}, and cannot be {tensor}")
    if not parameter.is_cpu:
        raise ValueError(f"{name!r} is on {parameter.device}, and packed layers run on the CPU")
    matrices = [tensor] if len(shape) == 2 else [tensor[index] for index in range(shape[0])]
    return PackedWeight.of(matrices, shape, parameter.dtype)
