"""A checkpoint as a transformers model that reads its matrices as it runs."""

import itertools
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._checkpoint import parse_config
from ._loading import integers_of
from ._modules import run_experts_singly
from ._projections import Part, Projection
from ._saving import class_of, config_of
from ._weight import Weight, aten


class StoredWeight(Weight):
    """Matrices that stay in the checkpoint, also as transformers stacks, joins or splits them."""

    @staticmethod
    def of(matrices: list[list[Part]], axis: int, rank: int) -> Weight:
        projections = [Projection(parts, axis) for parts in matrices]
        shape = [len(matrices), *projections[0].shape[:: 1 if axis == 1 else -1]]
        return StoredWeight(projections, shape[-rank:], torch.float32, torch.device("cpu"))

    @property
    def input_axis(self) -> int:
        """The axis of each matrix that its inputs run along."""
        return int(self.matrices[0].axis ^ self.is_transposed)

    def is_output_axis(self, axis: int) -> bool:
        return bool(axis % self.ndim == self.ndim - 1 - self.input_axis)


def _are_alike(weights: list[Any]) -> bool:
    if not all(isinstance(weight, StoredWeight) for weight in weights):
        return False
    kinds = {(w.input_axis, w.shape[:-2], w.matrices[0].shape[1]) for w in weights}
    return len(kinds) == 1


def _stack(weights: list[Any], axis: int = 0) -> Any:
    if (
        axis != 0
        or not _are_alike(weights)
        or {w.shape for w in weights} != {weights[0].shape[-2:]}
    ):
        return NotImplemented
    return StoredWeight.of([w.matrices[0].parts for w in weights], weights[0].input_axis, 3)


def _cat(weights: list[Any], axis: int = 0) -> Any:
    if not _are_alike(weights) or not weights[0].is_output_axis(axis):
        return NotImplemented
    each = zip(*(weight.matrices for weight in weights), strict=True)
    matrices = [[part for matrix in sides for part in matrix.parts] for sides in each]
    return StoredWeight.of(matrices, weights[0].input_axis, weights[0].ndim)


def _split(weight: StoredWeight, sizes: int | list[int], axis: int = 0) -> Any:
    # Once the model is loaded, its projections must stay the ones that it runs.
    if not weight.is_output_axis(axis) or weight.matrices[0].subject is not None:
        return NotImplemented
    pieces = []
    for rows in torch.arange(weight.shape[axis]).split(sizes):
        matrices = [list(_cut(matrix, int(rows[0]), len(rows))) for matrix in weight.matrices]
        pieces.append(StoredWeight.of(matrices, weight.input_axis, weight.ndim))
    return pieces


def _view(weight: StoredWeight, shape: list[int]) -> Any:
    """A matrix that the model views as a stack becomes a projection for each group of its rows."""
    if (plain := Weight.handlers[aten.view.default](weight, shape)) is not NotImplemented:
        return plain
    whole, shape = weight.matrices[0], torch.empty(weight.shape, device="meta").view(shape).shape
    is_stack = weight.ndim == 2 and len(shape) == 3 and whole.axis == weight.input_axis == 1
    if not is_stack or shape[2] != weight.shape[1] or whole.subject is None:
        return NotImplemented
    if not whole.groups:
        cuts = [list(_cut(whole, group * shape[1], shape[1])) for group in range(shape[0])]
        whole.groups = [replace(whole, parts=parts, index=at) for at, parts in enumerate(cuts)]
        place = whole.subject.projections.index(whole)
        whole.subject.projections[place : place + 1] = whole.groups
    is_same = len(whole.groups) == shape[0]
    return weight.derived(matrices=whole.groups, shape=shape) if is_same else NotImplemented


def _cut(projection: Projection, start: int, count: int) -> Iterator[Part]:
    for part in projection.parts:
        first, last = max(start, 0), min(start + count, part.rows.shape[0])
        if first < last:
            yield Part(part.rows.cut(first, last))
        start -= part.rows.shape[0]


def _embedding(weight: StoredWeight, tokens: Tensor, *options: Any) -> Any:
    (part, *others) = weight.matrices[0].parts
    if others or weight.input_axis != 1:
        return NotImplemented
    rows = torch.from_numpy(part.rows.gather(tokens.flatten().tolist()))
    return rows.to(weight.device, weight.dtype, copy=True).view(*tokens.shape, -1)


StoredWeight.handlers = Weight.handlers | {
    aten.embedding.default: _embedding,
    aten.stack.default: _stack,
    aten.cat.default: _cat,
    aten.view.default: _view,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
}


class StoredModel:
    """The model, with all but its matrices on the device in `float32`."""

    def __init__(
        self, source: _native.Source, folder: Path, device: torch.device, trusts_remote_code: bool
    ) -> None:
        state = {name: _read(source, name, shape) for name, shape in source.model.shapes().items()}
        state |= integers_of(source.checkpoint)
        settings = parse_config(source.model.config_json())
        self.model, report = _built(settings, state, folder, trusts_remote_code)
        names = {tensor.data_ptr(): name for name, tensor in state.items() if tensor.ndim == 1}

        #: The stored tensor of each norm weight or bias that transformers has taken as it is.
        self.vectors: dict[Tensor, _native.Slice] = {}
        #: Why a parameter has no values of the checkpoint's.
        self.faults: dict[Tensor, str] = {}
        faults = {name: "the checkpoint lacks it" for name in report["missing_keys"]} | {
            name: f"the checkpoint has shape {list(found)}, and the config needs {list(needed)}"
            for name, found, needed in report["mismatched_keys"]
        }
        moved: dict[Tensor, Tensor] = {}
        for prefix, module in self.model.named_modules():
            own = itertools.chain(module._parameters.items(), module._buffers.items())
            for leaf, old in [(leaf, old) for leaf, old in own if old is not None]:
                new = moved[old] = moved[old] if old in moved else _moved(old, device)
                setattr(module, leaf, new)
                if (name := f"{prefix}.{leaf}") in faults:
                    self.faults[new] = f"`{name}`: {faults[name]}"
                stored = names.get(old.data_ptr(), "") if old.ndim == 1 else ""
                if stored and state[stored].shape == old.shape and old.is_floating_point():
                    self.vectors[new] = source.whole(stored)


def _read(source: _native.Source, name: str, shape: list[int]) -> Tensor:
    if (found := source.matrices(name)) is None:
        return torch.from_numpy(source.model.array(name, "float32"))
    axis, matrices = found
    return StoredWeight.of([[Part(rows) for rows in parts] for parts in matrices], axis, len(shape))


def _moved(old: Tensor, device: torch.device) -> Tensor:
    new = old.derived(device=device) if isinstance(old, Weight) else old.detach().to(device)
    return nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new


def _built(
    settings: dict[str, Any], state: dict[str, Tensor], folder: Path, trusts_remote_code: bool
) -> Any:
    import transformers

    # Each of these would keep something of every layer.
    for section in [settings, *(value for value in settings.values() if isinstance(value, dict))]:
        for key in ["output_attentions", "output_hidden_states", "output_router_logits"]:
            section.pop(key, None)
    remote = settings.get("auto_map") or {}
    # Kimi K2 names DeepSeek-V3's class, under a model type that only its own code has.
    if settings.get("model_type") == "kimi_k2" and not trusts_remote_code:
        settings["model_type"] = "deepseek_v3"
    if settings.get("model_type") not in transformers.CONFIG_MAPPING and not (
        remote and trusts_remote_code
    ):
        advice = "its own code runs only with --trust-remote-code" if remote else "upgrade it"
        kind = settings.get("model_type")
        raise ValueError(f"transformers {transformers.__version__} has no `{kind}`; {advice}")
    try:
        if remote and trusts_remote_code:
            config, model_class = _remote(settings, remote, folder)
        else:
            config = config_of(settings)
            model_class = class_of(config)
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:
        raise ValueError(f"transformers cannot build {_failure(error)}") from error
    if model.config.is_encoder_decoder:
        raise ValueError("is an encoder and a decoder, and no causal language model")
    if getattr(model.config.get_text_config(), "vocab_size", None) is None:
        raise ValueError("has no vocabulary, and is no causal language model")
    run_experts_singly(model, ExitStack())
    return model.eval(), report


def _remote(settings: dict[str, Any], classes: dict[str, str], folder: Path) -> tuple[Any, Any]:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    def imported(*kinds: str) -> Any:
        name = next((classes[kind] for kind in kinds if kind in classes), None)
        return name and get_class_from_dynamic_module(name, folder)

    config_class = imported("AutoConfig")
    config = config_class.from_dict(settings) if config_class else config_of(settings)
    model_class = imported("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel")
    return config, model_class or class_of(config)


def _failure(error: Exception) -> str:
    """The parameter whose tensors do not fit together, or else the module whose constructor has
    raised, and its layer if it has one."""
    culprit, layer = "the model", ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for name in getattr(frame.f_locals.get("loading_info"), "conversion_errors", ()):
            return f"`{name}`, as its tensors are missing or differ in shape"
        if isinstance(module := frame.f_locals.get("self"), nn.Module):
            culprit = type(module).__name__
        if isinstance(index := frame.f_locals.get("layer_idx"), int):
            layer = f" in layer {index}"
    return f"{culprit}{layer}: {error!r}"
