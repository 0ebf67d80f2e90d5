"""`pack`: making a torch model compute straight from quantized weights, and `unpack`."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import nn

from .._options import Formats, Globs, flags, patterns
from .._rows import Rows
from .._tensor import MxTensor, inner_of
from . import _training
from ._device import NVFP4_RANGE
from ._inputs import Inputs
from ._modules import choose, quantized, substitute
from ._packed import PackedLinear, PackedMatrix, PackedWeight
from ._planes import Planes
from ._weight import Weight

_Model = TypeVar("_Model", bound=nn.Module)


def pack(
    model: _Model,
    format: str | None = None,
    *,
    scale_rule: str | None = None,
    keep: Globs = (),
    set: Formats = (),
    tensors: Mapping[str, MxTensor] | None = None,
) -> _Model:
    """Swaps the linear layers and experts of a model for packed ones, and returns it.

    They are those that `quantize_checkpoint` would round, with the same keywords. Or else they
    are exactly the parameters that `tensors` has others for, as from `calibrate`, or those that
    `prepare` has rounded.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 8), torch.nn.ReLU())
    >>> microscale.torch.pack(model, "nvfp4")[0]
    PackedLinear(in_features=64, out_features=8, bias=True, format=nvfp4)
    >>> model(torch.ones(3, 64)).shape
    torch.Size([3, 8])
    """
    recipe = flags(format=format, scale_rule=scale_rule, set=patterns(set, keep))
    inputs = {}
    if tensors is None:
        prepared = not recipe and _training.tensors_of(model)
        inputs = _training.inputs_of(model) if prepared else {}
        tensors = prepared or quantized(choose(model, recipe))
    elif recipe:
        raise ValueError("tensors are packed as they are, with no format, rule or pattern")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    weights = {}
    for name, tensor in tensors.items():
        if name not in parameters:
            raise ValueError(f"the model has no parameter {name!r}")
        weights[id(parameters[name])] = _weight_for(
            name, parameters[name], tensor, inputs.get(name)
        )
    _training.release(model)
    with ExitStack() as undo:
        substitute(model, weights, undo)
        undo.pop_all()
    swap_layers(model)
    return model


def unpack(model: _Model) -> _Model:
    """Gives a packed or a prepared model dense layers again, and returns it.

    Packed weights are decoded, and can then be trained. Prepared ones keep their unrounded values.

    >>> microscale.torch.unpack(microscale.torch.pack(torch.nn.Linear(64, 8)))
    Linear(in_features=64, out_features=8, bias=True)
    """
    _training.release(model)
    dense: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(weight, PackedWeight) and weight not in dense:
                dense[weight] = nn.Parameter(weight.dense().contiguous())
            setattr(module, name, dense.get(weight, weight))
    return model


def tensors_of(model: nn.Module) -> dict[str, MxTensor]:
    """The packed or prepared parameters of a model by name, as `quantize_checkpoint` takes them.

    >>> microscale.torch.tensors_of(microscale.torch.pack(torch.nn.Linear(64, 8)))
    {'weight': MxTensor(format='mxfp4', shape=(8, 64), axis=1, nbytes=272)}
    """
    tensors = _training.tensors_of(model)
    for name, weight in model.named_parameters():
        if isinstance(weight, PackedWeight) and (matrices := weight.tensors()):
            axis = matrices[0].axis + weight.ndim - 2
            tensors[name] = Rows.of(matrices).as_tensor(weight.shape, axis)
            scales = [
                each.inputs.scale for each in weight.matrices if each.inputs and each.inputs.scale
            ]
            tensors[name].input_amax = max(scales) * NVFP4_RANGE if scales else None
    return tensors


def swap_layers(model: nn.Module) -> None:
    """A subclass of `nn.Linear` keeps its own `forward`, whose products are packed all the same."""
    for module in model.modules():
        if type(module) is nn.Linear and isinstance(module.weight, PackedWeight):
            (matrix,) = module.weight.oriented()
            if matrix.axis == 1 and isinstance(matrix.rows, Planes):
                module.__class__ = PackedLinear
                PackedLinear.all.add(module)


def _weight_for(
    name: str, parameter: torch.Tensor, tensor: MxTensor, inputs: Inputs | None
) -> Weight:
    shape = tuple(inner_of(tensor).shape)
    if shape != parameter.shape or len(shape) not in (2, 3) or tensor.axis < len(shape) - 2:
        raise ValueError(f"{name!r} has shape {tuple(parameter.shape)}, and cannot be {tensor}")
    if parameter.is_meta:
        raise ValueError(f"{name!r} is on the meta device, or offloaded")
    matrices = [tensor] if len(shape) == 2 else [tensor[index] for index in range(shape[0])]
    return PackedWeight.of(
        [PackedMatrix.of(each, inputs) for each in matrices], shape, parameter.dtype
    ).to(parameter.device)
