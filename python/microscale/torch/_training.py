"""`prepare`: quantization-aware training, through just the rounding that an export will do.

A prepared module keeps its parameters, under their names. Its class gains a property for each,
which rounds it whenever it is read, however the model then multiplies by it.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._options import Formats, Globs, flags, patterns
from .._tensor import MxTensor
from ._device import codec_of
from ._inputs import Inputs
from ._modules import Choice, choose, quantized, shared_amax
from ._operators import fake_quantize, is_untraced

_Model = TypeVar("_Model", bound=nn.Module)


@dataclass
class _Rounding:
    """Of one parameter."""

    choice: Choice
    #: The weights that share its global scale, as their modules' parameters and their names there.
    sharing: list[tuple[dict[str, Any], str]]
    inputs: Inputs | None

    def of_weight(self, weight: Tensor) -> Tensor:
        amax = shared_amax([owner[name] for owner, name in self.sharing]) if self.sharing else None
        choice = self.choice
        options = choice.format, choice.axis, choice.scale_rule
        rounded = fake_quantize(weight, *options, tensor_amax=amax, divides=amax is not None)
        if is_untraced(weight):
            rounded = rounded.as_subclass(_Rounded)
            rounded.parameter = weight
        return rounded


class _Rounded(Tensor):
    """Passes what is assigned to its `data` on to its parameter, as when peft merges an adapter."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    data = property(Tensor.detach, lambda self, values: setattr(self.parameter, "data", values))


def prepare(
    model: _Model,
    format: str | None = None,
    *,
    activations: str | None = None,
    scale_rule: str | None = None,
    keep: Globs = (),
    set: Formats = (),
) -> _Model:
    """Makes a model train through the rounding of its linear layers and experts, and returns it.

    They are those that `quantize_checkpoint` would round, with its scale rules and its shared
    global scales, so `save` and `pack` give the very weights that a forward pass uses. Parameters
    and `state_dict` keep their names and their unrounded values, which gradients reach.

    >>> layer = microscale.torch.prepare(torch.nn.Linear(64, 8), "mxfp4")
    >>> torch.equal(layer.weight, ms.fake_quantize(layer.state_dict()["weight"], scale_rule="even"))
    True

    Args:
        format: By default `mxfp4`.
        activations: Rounds those layers' inputs to this format, as engines do. NVFP4's global
            scale is for the largest input so far in training mode.
        keep: As for `quantize_checkpoint`, as are `scale_rule` and `set`.
    """
    choices = choose(model, flags(format=format, scale_rule=scale_rule, set=patterns(set, keep)))
    if hasattr(model, "save_pretrained"):
        choices = [each for each in choices if each.is_set or not _stays_dense(model, each)]
    for choice in choices:
        codec_of(choice.format, choice.scale_rule)
    inputs = Inputs.usual(activations) if activations else None
    by_parameter = {choice.parameter: choice for choice in choices}
    groups: dict[int, list[Any]] = defaultdict(list)
    owners: dict[Any, dict[str, _Rounding]] = defaultdict(dict)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight in by_parameter:
                choice = by_parameter[weight]
                groups[choice.group].append((module._parameters, name))
                sharing = groups[choice.group] if choice.format == "nvfp4" else []
                is_table = isinstance(module, nn.Embedding)
                plain = replace(choice, parameter=None)
                owners[module][name] = _Rounding(plain, sharing, None if is_table else inputs)
                if inputs and not (is_table or _input_of(module, name)):
                    raise ValueError(
                        f"the inputs of {choice.name!r} cannot be reached; add it to keep="
                    )

    release(model)
    for module, roundings in owners.items():
        module._roundings = roundings
        module.__class__ = _prepared(module.__class__, *roundings)
        for name in roundings if inputs and inputs.format == "nvfp4" else []:
            zero = module._parameters[name].new_zeros((), dtype=torch.float32)
            module.register_buffer(f"{name}_input_amax", zero)
    for module in model.modules():
        # Only transformers' eager experts may gate without `_apply_gate`.
        modes = (
            module.get_experts_implementation()
            if hasattr(module, "get_experts_implementation")
            else {}
        )
        if (
            inputs
            and "eager" in modes.values()
            and any(hasattr(each, "_apply_gate") for each in owners)
        ):
            module.set_experts_implementation("grouped_mm")
    return model


def _stays_dense(model: Any, choice: Choice) -> bool:
    """Engines take no padded rows, and gpt-oss's own layout has only experts in MXFP4."""
    is_own_layout = (model.config.model_type, choice.format) == ("gpt_oss", "mxfp4")
    is_padded = choice.parameter.shape[choice.axis] % codec_of(choice.format).block_len
    return bool(is_padded or is_own_layout and choice.parameter.ndim == 2)


def _input_of(module: nn.Module, name: str) -> str | None:
    """Whether a weight multiplies the module's "first" argument, or its experts' "gated" values."""
    if getattr(module, "has_gate", False) and hasattr(module, "_apply_gate"):
        return "gated" if name == "down_proj" else "first"
    # `nn.MultiheadAttention` never calls its output's layer.
    is_called = not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
    return "first" if name == "weight" and is_called else None


def _rounded_input(module: nn.Module, place: str, x: Tensor) -> Tensor:
    for name, rounding in module._roundings.items():
        if rounding.inputs and _input_of(module, name) == place:
            if rounding.inputs.format != "nvfp4" or x.numel() == 0:
                return rounding.inputs.round(x)
            seen = getattr(module, f"{name}_input_amax")
            amax = x.detach().abs().nan_to_num(0, 0).amax().to(seen.dtype)
            if module.training:
                seen.copy_(torch.maximum(seen, amax))
            return fake_quantize(x, "nvfp4", tensor_amax=seen.where(seen > 0, amax).float())
    return x


@functools.cache
def _prepared(base: Any, *names: str) -> Any:
    class Prepared(base):  # type: ignore[misc]
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            if args:
                args = _rounded_input(self, "first", args[0]), *args[1:]
            elif kwargs:
                first = next(iter(kwargs))
                kwargs[first] = _rounded_input(self, "first", kwargs[first])
            return super().forward(*args, **kwargs)

        def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
            return _new_prepared, (base, *names), self.__getstate__()

    def rounded(name: str) -> property:
        return property(lambda self: self._roundings[name].of_weight(self._parameters[name]))

    for name in names:
        setattr(Prepared, name, rounded(name))
    if hasattr(base, "_apply_gate"):
        Prepared._apply_gate = lambda self, x: _rounded_input(
            self, "gated", base._apply_gate(self, x)
        )
    # Sharding and offloading know modules by their classes' names.
    Prepared.__name__ = base.__name__
    return Prepared


def _new_prepared(base: Any, *names: str) -> Any:
    return object.__new__(_prepared(base, *names))


def release(model: nn.Module) -> None:
    """Undoes `prepare`."""
    for module in model.modules():
        if roundings := vars(module).pop("_roundings", None):
            module.__class__ = type(module).__base__
            for name in roundings:
                module._buffers.pop(f"{name}_input_amax", None)


@contextmanager
def paused(model: nn.Module) -> Iterator[None]:
    """Has a model's weights read as its parameters for a while, as transformers' saving expects."""
    with ExitStack() as undo:
        for module in model.modules():
            if "_roundings" in vars(module):
                undo.callback(setattr, module, "__class__", type(module))
                module.__class__ = type(module).__base__
        yield


def _roundings_of(model: nn.Module) -> list[tuple[Choice, _Rounding, Tensor | None]]:
    """Each prepared parameter as it is now, with the largest of its inputs if that is followed."""
    names = {weight: name for name, weight in model.named_parameters()}
    found = {}
    for module in model.modules():
        for name, rounding in vars(module).get("_roundings", {}).items():
            weight = module._parameters[name]
            choice = replace(rounding.choice, name=names[weight], parameter=weight)
            found[weight] = choice, rounding, module._buffers.get(f"{name}_input_amax")
    return list(found.values())


def tensors_of(model: nn.Module) -> dict[str, MxTensor]:
    found = _roundings_of(model)
    tensors = quantized([choice for choice, _, _ in found])
    for choice, _, amax in found:
        tensors[choice.name].input_amax = None if amax is None else float(amax) or None
    return tensors


def inputs_of(model: nn.Module) -> dict[str, Inputs]:
    """By the names of the parameters whose inputs are rounded."""
    return {
        choice.name: Inputs.usual(rounding.inputs.format, None if amax is None else float(amax))
        for choice, rounding, amax in _roundings_of(model)
        if rounding.inputs
    }
