"""What an output should compute: transformers' result on its dequantized weights."""

import copy
import functools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from sweep.command import in_any_family
from sweep.tiny import auto_class, outputs
from tools import microscale

# MXFP4 loses 12%. Rows in the wrong place lose over 100%.
WORST_QUANTIZATION_ERROR = 0.25
TEXT, WINDOW_LEN = Path("fixtures/text.txt"), 512


class Wrong(Exception):
    """Something computes other than it should."""


def relative_error(expected: Any, found: Any) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp(1e-9))


def median_error(expected: Any, found: Any) -> float:
    """A near tie in a router may send a few positions elsewhere, so the median counts."""
    return float(((found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def check_outputs(expected: Any, found: Any, tolerance: float) -> None:
    error = median_error(expected, found)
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


@dataclass(frozen=True)
class Source:
    folder: Path
    model: Any


class Reference:
    """Checks on the way that `dequantize` gives the source back, in transformers' own forms."""

    def __init__(self, source: Source, output: Path, report: dict[str, Any]) -> None:
        self.source, self.output = source, output
        self.has_dynamic_activations = "--dynamic-activations" in (report["gpu_flags"] or "")
        self.needs_newer_llama_cpp = any("needs a llama.cpp" in text for text in report["warnings"])
        formats = {tensor["format"] for tensor in report["tensors"]}
        self.rounds_inputs = self.has_dynamic_activations or bool(formats & {"fp8", "fp8-block"})
        self.folder = output.with_name("plain")
        microscale("dequantize", output, self.folder, "--force", "--to-transformers", "--dtype=f32")
        self.model = load(self.folder, torch.float32)
        self.outputs = outputs(self.model)
        if report["calibrated"]:
            # Smoothing has changed the tensors, but not what they compute.
            check_outputs(outputs(source.model), self.outputs, 3 * WORST_QUANTIZATION_ERROR)
            return
        # An infinite ratio is null.
        if (microscale("compare", source.folder, output)["error"]["snr_db"] or math.inf) < 15:
            raise Wrong("compare pairs the wrong rows")

        twin = copy.deepcopy(source.model)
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

    @functools.cached_property
    def error_of_eight_bit_inputs(self) -> float:
        def rounded(_: Any, inputs: Any) -> Any:
            blocks = inputs[0].unflatten(-1, (-1, math.gcd(inputs[0].shape[-1], 32)))
            steps = blocks.abs().amax(-1, keepdim=True).clamp(1e-9) / 127
            return ((blocks / steps).round() * steps).flatten(-2), *inputs[1:]

        twin = copy.deepcopy(self.model)
        for name, module in twin.named_modules():
            if isinstance(module, torch.nn.Linear) or name.endswith(".experts"):
                module.register_forward_pre_hook(rounded)
        return median_error(self.outputs, outputs(twin))

    def check_evaluation(self, model: Any) -> None:
        """The model, with its rounded inputs and cache, must lose what `eval` says."""
        evaluated = in_any_family(
            "eval", self.source.folder, self.output, "--windows=2", "--text", TEXT
        )
        tokenizer = AutoTokenizer.from_pretrained(self.source.folder)
        tokens = tokenizer(TEXT.read_text("utf-8"), add_special_tokens=False).input_ids
        windows = torch.tensor(tokens[: 2 * WINDOW_LEN]).view(2, -1)
        # transformers refuses `float` on a quantized model, whose weights it has rounded to bf16.
        exact, weights = weights_of(self.model), weights_of(torch.nn.Module.float(model))
        for name in exact.keys() & weights.keys():
            weights[name].copy_(exact[name])
        expected, found = (
            each(input_ids=windows, use_cache=False).logits[:, :-1].log_softmax(-1)
            for each in [self.source.model, model]
        )
        kl = float((expected.exp() * (expected - found)).sum(-1).mean())
        # Each rounds its own inputs, which differ in their last bits, so the two are two samples.
        if not abs(kl - evaluated["kl"]) < 0.02 * kl + 4 * evaluated["kl_stderr"]:
            raise Wrong(f"its KL is {kl:.5f}, and that of eval {evaluated['kl']:.5f}")
