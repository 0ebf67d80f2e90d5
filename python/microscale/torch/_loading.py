"""`load`: any checkpoint as a transformers model, with its weights still quantized."""

import math
import os
from contextlib import ExitStack
from itertools import zip_longest
from typing import Any

import torch

from .. import _native
from .._arrays import Dtype, as_dtype, name_of
from .._checkpoint import EXACT_DTYPES, opened, parse_config
from .._options import StrPath
from .._tensor import MxTensor
from ._inputs import Inputs
from ._modules import run_experts_singly
from ._packed import PackedMatrix, PackedWeight
from ._packing import swap_layers
from ._saving import class_of, config_of

#: Smaller tensors are read in float32, in which transformers keeps some routers and norms.
_LARGE_LEN = 1 << 20


def load(source: StrPath, *, dtype: Dtype = None, model_class: Any = None, **options: Any) -> Any:
    """Loads a checkpoint in any layout into a transformers model on the CPU, as `pack` leaves one.

    MX and NVFP4 weights stay packed, and are never held dense; other schemes are decoded. Inputs
    are rounded where the checkpoint declares that, as an engine does; keys and values are not.

    >>> model = microscale.torch.load("fixtures/layouts/ct-mxfp4/model")
    >>> model.model.layers[0].mlp.up_proj.packed.format
    'mxfp4'
    >>> model.generate(torch.tensor([[1, 2]]), min_new_tokens=3, max_new_tokens=3).shape
    torch.Size([1, 5])

    Args:
        source: A folder, a `.gguf` file, or a Hugging Face id.
        dtype: Of the activations and the dense weights; by default the config's, or else float32.
        model_class: A model's class or an `Auto` one; by default the one that the config names.
        options: For the class's `from_pretrained`, such as `attn_implementation`.
    """
    from transformers import GenerationConfig

    checkpoint = opened(source)
    stored = _native.TransformersModel(checkpoint)
    config = options.pop("config", None) or config_of(parse_config(stored.config_json()))
    for key in [key for key in options if hasattr(config, key)]:
        setattr(config, key, options.pop(key))
    if dtype is None or dtype == "auto":
        dtype = config.dtype or "float32"
    dtype = getattr(torch, name_of(dtype))
    state = {
        name: _read(checkpoint, stored, name, shape, dtype)
        for name, shape in stored.shapes().items()
    }
    state |= integers_of(checkpoint)
    if (checkpoint.path / "generation_config.json").exists():
        options.setdefault("generation_config", GenerationConfig.from_pretrained(checkpoint.path))

    if model_class is None:
        model_class = class_of(config)
    elif hasattr(model_class, "_model_mapping"):
        model_class = model_class._model_mapping[type(config)]
    model = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, **options
    )
    model.name_or_path = model.config.name_or_path = os.fspath(source)
    packed = [weight for weight in model.parameters() if isinstance(weight, PackedWeight)]
    for weight in packed:
        weight.requires_grad_(False)
    if any(weight.ndim == 3 for weight in packed):
        run_experts_singly(model, ExitStack())
    swap_layers(model)
    return model


def _read(
    checkpoint: _native.Checkpoint,
    stored: _native.TransformersModel,
    name: str,
    shape: list[int],
    dtype: torch.dtype,
) -> torch.Tensor:
    axis, declared = stored.input_roundings(checkpoint, name) or (1, [])
    inputs = [each and Inputs(*each) for each in declared]
    if tensors := stored.matrices(name):
        matrices = [
            PackedMatrix.of(MxTensor(tensor), each) for tensor, each in zip_longest(tensors, inputs)
        ]
        return PackedWeight.of(matrices, shape, dtype)
    if any(inputs):
        values = as_dtype(stored.array(name, name_of(dtype)), dtype).view(-1, *shape[-2:])
        rows = values if axis == 1 else values.mT
        matrices = [PackedMatrix(own, axis, each) for own, each in zip(rows, inputs, strict=True)]
        return PackedWeight.of(matrices, shape, dtype)
    dtype = dtype if math.prod(shape) >= _LARGE_LEN or dtype.itemsize > 4 else torch.float32
    return as_dtype(stored.array(name, name_of(dtype)), dtype)


def integers_of(checkpoint: _native.Checkpoint) -> dict[str, torch.Tensor]:
    """The integer tensors as stored: no engine renames them, and floats would round them."""
    infos = [checkpoint.info(name) for name in checkpoint.names()]
    return {
        info["name"]: torch.from_numpy(checkpoint.bytes(info["name"]).view(dtype)).view(
            info["shape"]
        )
        for info in infos
        if (dtype := EXACT_DTYPES.get(info["stored_type"]))
    }
