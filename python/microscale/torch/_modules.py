"""Choosing which parameters of a torch model to quantize, and swapping them for stand-ins."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._options import flags
from .._quantizing import quantize
from .._rows import Rows
from .._tensor import MxTensor
from ._weight import Weight


@dataclass(frozen=True)
class Choice:
    """A parameter to quantize, and its format."""

    name: str
    parameter: nn.Parameter
    format: str
    scale_rule: str | None
    #: The axis of its inputs.
    axis: int
    #: The same for all weights that engines fuse, which share NVFP4's global scale.
    group: int
    #: Whether a pattern has decided the format.
    is_set: bool


def choose(model: nn.Module, recipe: list[str]) -> list[Choice]:
    """The matrices and stacks that a checkpoint of this model would have quantized, in order."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    parameters = {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.is_floating_point() and not isinstance(parameter, Weight)
    }
    assigned = _assign(recipe, parameters)
    for name in _disguised_tables(model, parameters):
        assigned.pop(name, None)
    if not assigned:
        raise ValueError("the model has no linear layers that are left to quantize")

    return [Choice(name, parameters[name], **fields) for name, fields in assigned.items()]


def _assign(recipe: list[str], parameters: Mapping[str, nn.Parameter]) -> dict[str, dict[str, Any]]:
    shapes = [(name, tuple(parameter.shape)) for name, parameter in parameters.items()]
    return {
        name: fields
        for (name, shape), fields in zip(shapes, _native.assign(recipe, shapes), strict=True)
        if fields is not None and len(shape) <= 3 and fields["axis"] >= len(shape) - 2
    }


def _disguised_tables(model: nn.Module, parameters: Mapping[str, nn.Parameter]) -> list[str]:
    """The embeddings that would be taken for linear layers, by their names."""
    kinds = nn.Embedding | nn.EmbeddingBag
    tables = {id(module.weight) for module in model.modules() if isinstance(module, kinds)}
    return [name for name in _assign(flags(), parameters) if id(parameters[name]) in tables]


def shared_amax(weights: Iterable[Tensor]) -> Tensor:
    """The largest magnitude of weights that share NVFP4's global scale, for each of a stack."""
    ends = (weight.detach().flatten(-2).aminmax(dim=-1) for weight in weights)
    return functools.reduce(
        torch.maximum, (torch.maximum(-low, high) for low, high in ends)
    ).float()


def quantized(choices: Sequence[Choice]) -> dict[str, MxTensor]:
    """What a checkpoint would hold of these parameters."""
    groups = defaultdict(list)
    for choice in choices:
        if choice.parameter.is_meta:
            raise ValueError(
                f"{choice.name!r} has no values: it is on the meta device, or offloaded"
            )
        if not shared_amax([choice.parameter]).isfinite().all():
            raise ValueError(f"{choice.name!r} has values that are NaN or infinite")
        groups[choice.group].append(choice.parameter)
    tensors = {}
    for choice in choices:
        weight, axis = choice.parameter.detach(), choice.axis - choice.parameter.ndim
        amaxes = shared_amax(groups[choice.group]).flatten().tolist()
        options: dict[str, Any] = {"axis": axis, "scale_rule": choice.scale_rule}
        matrices = [
            quantize(matrix, choice.format, tensor_amax=amax, **options)
            for matrix, amax in zip(weight if weight.ndim == 3 else [weight], amaxes, strict=True)
        ]
        tensors[choice.name] = Rows.of(matrices).dividing().as_tensor(weight.shape, choice.axis)
    return tensors


def substitute(model: nn.Module, weights: Mapping[int, Weight], undo: ExitStack) -> None:
    """Replaces the parameters with these `id`s, wherever they are tied."""
    parameters = {key: nn.Parameter(weight, requires_grad=False) for key, weight in weights.items()}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if id(old) in parameters:
                undo.callback(setattr, module, name, old)
                setattr(module, name, parameters[id(old)])
    if any(weight.ndim == 3 for weight in weights.values()):
        run_experts_singly(model, undo)


def run_experts_singly(model: nn.Module, undo: ExitStack) -> None:
    """Selects eager MoE experts: transformers' other modes hand a whole stack to one kernel."""
    for module in model.modules():
        if hasattr(module, "set_experts_implementation"):
            undo.callback(module.set_experts_implementation, module.get_experts_implementation())
            module.set_experts_implementation("eager")
