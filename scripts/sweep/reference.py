"""What an output should compute: transformers' result on its dequantized weights."""

import copy
import functools
import re
from pathlib import Path
from typing import Any

import torch

from sweep.tiny import auto_class, outputs
from tools import microscale

# MXFP4 loses 12%. Rows in the wrong place lose over 100%.
WORST_QUANTIZATION_ERROR = 0.25


class Wrong(Exception):
    """Something computes other than it should."""


def relative_error(expected: Any, found: Any) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp(1e-9))


def check_outputs(expected: Any, found: Any, tolerance: float) -> None:
    """A near tie in a router may send a few positions elsewhere, so the median counts."""
    errors = (found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    error = float(errors.median())
    if not error <= tolerance or not found.isfinite().all():
        raise Wrong(f"outputs are off by {error:.3f}")


def load(folder: Path, dtype: Any) -> Any:
    kind = re.findall(r'^  "model_type": "(.*?)"', (folder / "config.json").read_text(), re.M)[0]
    model, notes = auto_class(kind).from_pretrained(folder, dtype=dtype, output_loading_info=True)
    if notes["missing_keys"]:
        raise Wrong(f"transformers misses {sorted(notes['missing_keys'])[:2]} in {folder.name}")
    return model.eval()


def weights_of(model: Any) -> dict[str, Any]:
    """By names that a multimodal model shares with its language model."""
    return {re.sub("(language|text)_model.", "", k): v for k, v in model.state_dict().items()}


class Reference:
    """Checks on the way that `dequantize` gives the source back, in transformers' own forms."""

    def __init__(self, source: Any, output: Path) -> None:
        self.folder = output.with_name("plain")
        microscale("dequantize", output, self.folder, "--force", "--to-transformers", "--dtype=f32")
        self.model = load(self.folder, torch.float32)
        self.outputs = outputs(self.model)

        twin = copy.deepcopy(source)
        originals = weights_of(twin)
        for name, weight in weights_of(self.model).items():
            if not relative_error(originals[name], weight) < WORST_QUANTIZATION_ERROR:
                raise Wrong(f"{name} comes back as something else")
            originals[name].copy_(weight)
        # The config has been there and back too.
        check_outputs(outputs(twin), self.outputs, 1e-3)

    @functools.cached_property
    def outputs_in_bf16(self) -> Any:
        return outputs(load(self.folder, torch.bfloat16))
