"""`save`: a live transformers model as a checkpoint, in any layout."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from .. import _native
from .._converting import quantize_checkpoint
from .._options import StrPath, patterns
from .._reports import Report
from .._tensor import MxTensor
from . import _training
from ._device import codec_of
from ._packed import PackedWeight
from ._packing import tensors_of

_SIDE_FILES = ["README.md", "LICENSE*", "NOTICE*", "*processor_config.json"]
_TOKENIZER_FILES = [
    "tokenizer*",
    "*tokens*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "tekken.json",
]
_TOKENIZER_FILES += ["chat_template.*"]


def save(
    model: nn.Module,
    out: StrPath,
    format: str | None = None,
    *,
    tokenizer: Any = None,
    **keywords: Any,
) -> Report:
    """Writes a transformers model as it is now, with its trained norms and embeddings.

    Prepared and packed weights keep exactly their codes, and any other stays dense unless `set`
    names it, as do those that engines fuse with it. If their inputs are rounded, the checkpoint
    declares so. A model that has no such weights is quantized as its checkpoint would be. A dense
    copy passes through a hidden folder beside `out`.

    >>> from transformers import AutoModelForCausalLM
    >>> model = AutoModelForCausalLM.from_pretrained("fixtures/models/llama")
    >>> microscale.torch.save(microscale.torch.prepare(model, "nvfp4"), folder / "out").layout
    'compressed-tensors'

    Args:
        tokenizer: Or a processor. By default that of the checkpoint that the model came from.
        keywords: Those of `quantize_checkpoint`, such as `layout` and `force`.
    """
    # `torch.compile` wraps a model.
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "peft_config") and any("lora_" in name for name in model.state_dict()):
        raise ValueError("the model has an adapter; call merge_and_unload() first")
    if not hasattr(model, "save_pretrained"):
        raise TypeError(f"a {type(model).__name__} is no transformers model; see tensors_of")
    rounded = tensors_of(model)
    if tensors := _where_fused_alike(model, rounded):
        if format and all(each.format != codec_of(format).format for each in tensors.values()):
            raise ValueError(f"the model is not rounded to {format}; unpack it, or give no format")
        keywords["set"] = ["*=keep", *patterns(keywords.get("set", ()), ())]
        if "dynamic_activations" not in keywords:
            keywords["dynamic_activations"] = _rounds_inputs(model, tensors)
    elif rounded:
        raise ValueError("every packed layer is fused with a dense one; unpack the model first")
    if _is_hub_id(model.name_or_path):
        keywords.setdefault("base_model", model.name_or_path)
    Path(out).absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=".microscale-", dir=Path(out).absolute().parent
    ) as folder:
        _save_dense(model, folder)
        _copy_side_files(model.name_or_path, folder, with_tokenizer=tokenizer is None)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        report: Report = quantize_checkpoint(folder, out, format, tensors=tensors, **keywords)
    return report


def _where_fused_alike(model: nn.Module, tensors: dict[str, MxTensor]) -> dict[str, MxTensor]:
    """Engines fuse some layers, so beside a dense one, as after a merge, the others are decoded."""
    shapes = [(name, tuple(weight.shape)) for name, weight in model.named_parameters()]
    groups = {
        name: name.rpartition(".")[0] if len(shape) == 3 else assigned["group"]
        for (name, shape), assigned in zip(shapes, _native.assign([], shapes), strict=True)
        if assigned
    }
    dense = {group for name, group in groups.items() if name not in tensors}
    return {name: tensor for name, tensor in tensors.items() if groups.get(name) not in dense}


def _rounds_inputs(model: nn.Module, tensors: dict[str, MxTensor]) -> bool:
    packed = (
        (name, each) for name, each in model.named_parameters() if isinstance(each, PackedWeight)
    )
    inputs = _training.inputs_of(model) | {name: each.matrices[0].inputs for name, each in packed}
    rounded = {name: each for name, each in inputs.items() if each and name in tensors}
    for name, each in rounded.items():
        if each.format != tensors[name].format:
            raise ValueError(
                f"no checkpoint declares {each.format} inputs for {tensors[name].format} weights; "
                "dynamic_activations=False saves the weights alone"
            )
        if each.format == "nvfp4" and not each.scale:
            raise ValueError(f"the inputs of {name!r} have no scale; run a batch in training mode")
    return bool(rounded)


def _save_dense(model: Any, folder: str) -> None:
    state, dense = model.state_dict(keep_vars=True), {}
    for weight in state.values():
        if isinstance(weight, PackedWeight):
            dense[weight] = weight.dense().cpu().contiguous()
    state = {
        name: dense.get(each, each).detach()
        for name, each in state.items()
        if not name.endswith("_input_amax")
    }
    with _training.paused(model):
        model.save_pretrained(folder, state_dict=state)


def _copy_side_files(source: str, folder: str, with_tokenizer: bool) -> None:
    from huggingface_hub import try_to_load_from_cache

    if _is_hub_id(source) and isinstance(
        config := try_to_load_from_cache(source, "config.json"), str
    ):
        source = str(Path(config).parent)
    globs = _SIDE_FILES + _TOKENIZER_FILES * with_tokenizer if source else []
    for file in (file for glob in globs for file in Path(source).glob(glob) if file.is_file()):
        shutil.copyfile(file, Path(folder, file.name))


def _is_hub_id(source: str) -> bool:
    return bool(re.fullmatch(r"[\w.-]+/[\w.-]+", source)) and not Path(source).exists()
