# /// script
# dependencies = [
#     "accelerate", "amd-quark==0.13", "nvidia-modelopt==0.49.0", "torch==2.11.*",
#     "transformers<5.17",
# ]
# ///
"""Has ModelOpt and Quark decode our outputs in their layouts, and compares with `dequantize`.

They need other versions than the other scripts do, so this has an environment of its own.
Usage: uv run scripts/vendors.py MODEL...
Only a model whose matrices fill tiles of 128 goes through `fp8-block`.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
from modelopt.torch.quantization import qtensor
from quark.torch import import_model_from_safetensors
from safetensors.torch import load_file

from tools import Refused, microscale

BRIEFLY = ["--calibrate=fixtures/text.txt", "--text-only", "--windows=2"]
RECIPES = [[f"--format={kind}"] for kind in ["mxfp4", "mxfp8", "nvfp4", "fp8", "fp8-block"]]
RECIPES += [[f"--gpu={gpu}", *BRIEFLY] for gpu in ["hopper", "blackwell", "mi355"]]


def by_modelopt(folder: Path, plain: dict[str, Any]) -> dict[str, Any]:
    own = json.loads((folder / "hf_quant_config.json").read_text())
    converted = convert_hf_quant_config_format(own)
    written = json.loads((folder / "config.json").read_text())["quantization_config"]
    for key in ["quant_algo", "quant_method", "quantized_layers", "ignore"]:
        assert converted.get(key) == written.get(key), key
    assert ("kv_cache_scheme" in converted) == ("kv_cache_scheme" in written)

    stored, decoded = load_file(folder / "model.safetensors"), {}
    for name, codes in stored.items():
        scale = stored.get(f"{name}_scale", stored.get(f"{name}_scale_inv"))
        if scale is None:
            continue
        module = name.removesuffix(".weight")
        layers = own["quantization"].get("quantized_layers", {"": own["quantization"]})
        layer = next(layers[key] for key in layers if f"{module}.".startswith(key and f"{key}."))
        blocks = {-1: layer.get("group_size")}
        match layer["quant_algo"].removeprefix("W4A16_"):
            case "FP8_PER_CHANNEL_PER_TOKEN":
                kind, options = qtensor.FP8QTensor, {"scale": scale[:, None]}
            case "FP8_PB_WO":
                scale = scale.reshape(len(scale), -1)
                kind = qtensor.FP8QTensor
                options = {"scale": scale, "block_sizes": blocks | {-2: blocks[-1]}}
            case algorithm:
                kind = getattr(qtensor, f"{algorithm}QTensor")
                options = {"scale": scale, "block_sizes": blocks}
                options["double_scale"] = stored.get(f"{name}_scale_2")
        decoded[name] = kind(plain[name].shape, torch.float32, codes).dequantize(**options)
    return decoded


def by_quark(folder: Path, plain: dict[str, Any]) -> dict[str, Any]:
    model = import_model_from_safetensors(None, str(folder), device="cpu")
    quantized = {
        f"{name}.weight": layer
        for name, layer in model.named_modules()
        if getattr(layer, "weight_quantizer", None) is not None
    }
    return {name: weight_of(layer) for name, layer in quantized.items()}


def weight_of(layer: Any) -> Any:
    quantizer = layer.weight_quantizer
    if layer.weight.dtype == torch.float8_e4m3fn and quantizer.qspec.scale_format == "e8m0":
        # Quark loads MXFP8, and has no routine to decode it.
        return layer.weight.float() * quantizer.unpack_params()[0].repeat_interleave(32, -1)
    return quantizer(layer.weight.data)


def check(model: str, layout: str, flags: list[str], work: Path) -> str:
    out, plain = work / "out", work / "plain"
    try:
        report = microscale("quantize", model, out, "--force", f"--layout={layout}", *flags)
    except Refused as refusal:
        return f"refused: {refusal}".strip()
    microscale("dequantize", out, plain, "--force", "--dtype=f32")
    expected = load_file(plain / "model.safetensors")
    tiled = [expected[t["name"]] for t in report["tensors"] if t["format"] == "fp8-block"]
    if layout == "quark" and any(len(weight) % 128 for weight in tiled):
        return "skipped: Quark's package takes only whole tiles"
    found = {"modelopt": by_modelopt, "quark": by_quark}[layout](out, expected)
    assert found.keys() == {tensor["name"] for tensor in report["tensors"] if tensor["format"]}
    for name, weight in found.items():
        # They multiply in another order, and Quark in the model's type.
        tolerance = 2 * torch.finfo(weight.dtype).eps
        torch.testing.assert_close(weight.float(), expected[name], rtol=tolerance, atol=0)
    return f"{len(found)} weights are right"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for model in sys.argv[1:]:
            for layout in ["modelopt", "quark"]:
                for flags in RECIPES:
                    print(model, layout, flags[0], check(model, layout, flags, Path(folder)))
