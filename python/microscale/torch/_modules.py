"""Which parameters of a model are quantized, and putting others in their place."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import nn

from .. import _native
from .._options import Recipe
from ._weight import Weight


@dataclass(frozen=True)
class Choice:
    name: str
    parameter: nn.Parameter
    format: str
    scale_rule: str | None
    #: That of its inputs.
    axis: int
    #: The largest magnitude among the weights that engines fuse it with, for NVFP4's factor.
    amax: float


def choose(model: nn.Module, recipe: Recipe) -> list[Choice]:
    """The matrices and stacks that a checkpoint of this model would have quantized, in order."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(model).__name__}")
    floats = {name: own for name, own in model.named_parameters() if own.is_floating_point()}
    assigned = _native.assign(recipe, [(name, tuple(own.shape)) for name, own in floats.items()])
    # Names alone do not always tell these from linear layers.
    tables = {
        id(own.weight) for own in model.modules() if isinstance(own, nn.Embedding | nn.EmbeddingBag)
    }

    chosen, amaxes = [], dict[int, float]()
    for (name, parameter), own in zip(floats.items(), assigned, strict=True):
        has_matrices = own is not None and parameter.ndim <= 3 and own["axis"] >= parameter.ndim - 2
        if (
            own is None
            or not has_matrices
            or id(parameter) in tables
            or isinstance(parameter, Weight)
        ):
            continue
        group = own.pop("group")
        amaxes[group] = max(amaxes.get(group, 0.0), _amax(name, parameter))
        chosen.append((group, {"name": name, "parameter": parameter, **own}))
    if not chosen:
        raise ValueError("the model has no linear layers that are left to quantize")
    return [Choice(**fields, amax=amaxes[group]) for group, fields in chosen]


def _amax(name: str, parameter: nn.Parameter) -> float:
    if parameter.is_meta:
        raise ValueError(f"{name!r} has no values: it is on the meta device, or offloaded")
    amax = torch.stack(parameter.detach().aminmax()).abs().max()
    if not amax.isfinite():
        raise ValueError(f"{name!r} has values that are NaN or infinite")
    return float(amax)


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
    """transformers' other ways hand a whole stack to a kernel of their own."""
    for module in model.modules():
        if hasattr(module, "set_experts_implementation"):
            undo.callback(module.set_experts_implementation, module.get_experts_implementation())
            module.set_experts_implementation("eager")
