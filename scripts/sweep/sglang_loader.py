"""SGLang's own scheme selection, and the parameters that each scheme makes, without its kernels."""

import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file

from sweep.reference import Wrong


class Linear(torch.nn.Module):
    """Targets match a module by the name of its class."""


def check(packed: Path) -> None:
    sys.modules.setdefault("meteorjson", MagicMock())
    from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
        CompressedTensorsConfig,
    )

    CompressedTensorsConfig._check_scheme_supported = MagicMock(return_value=True)
    settings = json.loads((packed / "config.json").read_text())["quantization_config"]
    config = CompressedTensorsConfig.from_config(settings)
    stored = load_file(packed / "model.safetensors")
    for name, tensor in stored.items():
        module, _, leaf = name.rpartition(".")
        if not (module.endswith("_proj") and leaf in ("weight", "weight_packed")):
            continue
        layer = Linear()
        scheme = config.get_linear_scheme(layer, module)
        if (scheme is None) != (leaf == "weight"):
            raise Wrong(f"{module} is taken for something else")
        if scheme is None:
            continue
        scheme.create_weights(
            layer, output_partition_sizes=[len(tensor)], weight_loader=None,
            input_size_per_partition=2 * tensor.shape[1], params_dtype=torch.bfloat16,
        )  # fmt: skip
        for part, parameter in layer.named_parameters():
            found = stored.get(f"{module}.{part}")
            if found is None or (found.shape, found.dtype) != (parameter.shape, parameter.dtype):
                raise Wrong(f"{module}.{part} is missing, or is not what its scheme makes")
