"""Mapping quantized parameters to the tensor names and shapes that transformers saves."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._checkpoint import parse_config
from .._names import with_prefix_of
from .._rows import Rows
from .._tensor import MxTensor


def config_of(settings: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    if settings.get("model_type") not in CONFIG_MAPPING:
        raise ValueError(f"transformers has no model type {settings.get('model_type')!r}")
    return CONFIG_MAPPING[settings["model_type"]].from_dict(settings)


def class_of(config: Any) -> Any:
    import transformers

    for name in config.architectures or []:
        if isinstance(getattr(transformers, name, None), type):
            return getattr(transformers, name)
    generators = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return (generators if type(config) in generators else transformers.MODEL_MAPPING)[type(config)]


def as_saved(config_json: str, tensors: Mapping[str, MxTensor]) -> dict[str, MxTensor]:
    """Has transformers rename, split and join the numbers of their rows, and follows those."""
    from transformers import CONFIG_MAPPING
    from transformers.core_model_loading import revert_weight_conversion

    settings = parse_config(config_json)
    if settings.get("model_type") not in CONFIG_MAPPING:
        return dict(tensors)
    settings.pop("quantization_config", None)
    config = config_of(settings)
    with torch.device("meta"):
        model = class_of(config)(config)

    # Numbers take more room than codes, and nothing is joined across layers.
    layers: dict[str, dict[str, MxTensor]] = defaultdict(dict)
    for name, tensor in with_prefix_of(model.state_dict(), tensors).items():
        layers[re.split(r"(?<=\d)\.", name)[0] if re.search(r"\d\.", name) else ""][name] = tensor
    saved = {}
    for layer in layers.values():
        numbering = _Numbering(layer)
        for name, numbers in revert_weight_conversion(model, numbering.numbers).items():
            saved[name] = numbering.follow(name, numbers)
    return saved


class _Numbering:
    """Stand-ins for some tensors, in which each value is the number of its row."""

    def __init__(self, tensors: Mapping[str, MxTensor]) -> None:
        self.tensors = list(tensors.values())
        self.starts = np.cumsum([0, *(tensor.scales[..., 0].size for tensor in self.tensors)])
        self.numbers = {}
        for index, (name, tensor) in enumerate(tensors.items()):
            rows = torch.arange(self.starts[index], self.starts[index + 1], dtype=torch.int32)
            rows = rows.view(tensor.scales.shape[:-1]).unsqueeze(tensor.axis)
            self.numbers[name] = rows.expand(tensor.shape)

    def follow(self, name: str, numbers: torch.Tensor) -> MxTensor:
        """The tensor that has the rows of these numbers."""
        lowest, highest = (int(end) for end in numbers.aminmax())
        first, last = np.searchsorted(self.starts, [lowest, highest], "right") - 1
        sources = self.tensors[first : last + 1]
        axis = _row_axis(numbers)
        kinds = {(source.format, source.shape[source.axis]) for source in sources}
        if axis is None or kinds != {(sources[0].format, numbers.shape[axis])}:
            raise ValueError(f"{name!r} would be saved with blocks that are cut, or of two formats")
        indices = numbers.select(axis, 0).flatten().numpy() - self.starts[first]
        tensor = Rows.of(sources).take(indices).as_tensor(numbers.shape, axis)
        amaxes = [source.input_amax for source in sources if source.input_amax is not None]
        tensor.input_amax = max(amaxes, default=None)
        return tensor


def _row_axis(numbers: torch.Tensor) -> int | None:
    """The axis along which the numbers stay the same, and the longest if several are such."""
    axes = [
        axis
        for axis in range(numbers.ndim)
        if torch.equal(numbers.select(axis, 0), numbers.select(axis, -1))
    ]
    return max(axes, key=numbers.size, default=None)
