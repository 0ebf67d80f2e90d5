"""A small checkpoint in each layout, beside the values that it must decode to.

compressed-tensors, MLX, torchao, gguf and comfy-kitchen write their own. The other layouts are
torchao's blocks under the names, types and configs that their vendors use.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import numpy as np
import torch
from comfy_kitchen.tensor import QuantizedTensor
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from transformers import AutoModelForCausalLM, CompressedTensorsConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from .numbers import ELEMENTS

Tensors = dict[str, Any]


def weight(*shape: int) -> Any:
    return (torch.randn(shape) * 2.0 ** torch.randint(-6, 2, (*shape[:-1], 1))).bfloat16()


def raw(tensor: Any) -> Any:
    return tensor.view(torch.uint8)


def blocks(name: str, *shape: int) -> tuple[Any, Any, Any]:
    """Elements, scale bytes and values."""
    tensor = MXTensor.to_mx(weight(*shape), ELEMENTS[name], 32)
    elements = tensor.qdata
    if "fp6" in name:
        bits = np.unpackbits(elements.numpy()[..., None], axis=-1, count=6, bitorder="little")
        elements = torch.tensor(np.packbits(bits.reshape(*shape[:-1], -1), -1, "little"))
    return elements, raw(tensor.scale), tensor.dequantize(torch.float32)


def nvfp4(*shape: int, swizzled: bool = False) -> Any:
    source = weight(*shape)
    factor = source.float().abs().max() / 2688
    return NVFP4Tensor.to_nvfp4(source, per_tensor_scale=factor, is_swizzled_scales=swizzled)


def save(folder: Path, stored: Tensors | None, expected: Tensors, config: Any = None) -> None:
    (folder / "model").mkdir(parents=True, exist_ok=True)
    if stored is not None:
        save_file(stored, folder / "model/model.safetensors")
    if config is not None:
        (folder / "model/config.json").write_text(json.dumps(config, indent=2) + "\n")
    values = {name: tensor.float().contiguous() for name, tensor in expected.items()}
    save_file(values, folder / "expected.safetensors")


def write_compressed_tensors(root: Path, name: str) -> None:
    folder = root / f"layouts/ct-{name}"
    model = AutoModelForCausalLM.from_pretrained(root / "models/llama")
    scheme = quantization.preset_name_to_scheme(f"{name.upper()}A16", ["Linear"])
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in filter(lambda module: hasattr(module, "weight_scale"), model.modules()):
        groups, factor = module.weight.data.unflatten(1, (-1, scheme.weights.group_size)), None
        if name == "nvfp4":
            factor = module.weight_global_scale.data = generate_gparam(groups.min(), groups.max())
        limits = groups.amin(-1), groups.amax(-1)
        module.weight_scale.data = calculate_qparams(*limits, scheme.weights, factor)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder / "model")
    compressor.update_config(folder / "model")
    dense = CompressedTensorsConfig(dequantize=True)
    state = AutoModelForCausalLM.from_pretrained(folder / "model", quantization_config=dense)
    key = "model.layers.1.self_attn.k_proj.weight"
    save(folder, None, {key: state.state_dict()[key]})


def write_gpt_oss(folder: Path) -> None:
    elements, scales, values = blocks("mxfp4", 2, 64, 32)
    elements, norm = elements.view(2, 64, 1, 16), {"model.norm.weight": weight(64)}
    name = "model.layers.0.mlp.experts.down_proj"
    config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    stored = {f"{name}_blocks": elements, f"{name}_scales": scales} | norm
    save(folder / "gpt-oss", stored, {name: convert_moe_packed_tensors(elements, scales)}, config)
    name, norm = "block.0.mlp.mlp2_weight", {"norm.scale": weight(64)}
    stored = {f"{name}.blocks": elements, f"{name}.scales": scales} | norm
    save(folder / "gpt-oss-original", stored, {name: values} | norm, {"num_experts": 2})


def write_mlx(folder: Path) -> None:
    stored: Tensors = {}
    expected: Tensors = {}
    settings: dict[str, Any] = {"group_size": 32, "bits": 4, "mode": "mxfp4"}
    for name, entry in {
        "experts": settings.copy(),
        "eight": {"group_size": 32, "bits": 8, "mode": "mxfp8"},
        "nvidia": {"group_size": 16, "bits": 4, "mode": "nvfp4"},
        "router": {"group_size": 64, "bits": 6},
    }.items():
        parts = mx.quantize(mx.array(weight(2, 3, 64).float().numpy()), **entry)
        stored |= dict(
            zip([f"{name}.weight", f"{name}.scales", f"{name}.biases"], parts, strict=False)
        )
        expected[f"{name}.weight"] = torch.tensor(
            np.array(mx.dequantize(*parts, **entry, dtype=mx.float32))
        )
        if name != "experts":
            settings[name] = entry
    save(folder, None, expected, {"quantization": settings})
    mx.save_safetensors(str(folder / "model/model.safetensors"), stored, {"format": "mlx"})


def write_torchao(folder: Path) -> None:
    tensors = {
        f"{name}.weight": MXTensor.to_mx(weight(3, 64), element, 32)
        for name, element in ELEMENTS.items()
    }
    element = ELEMENTS["mxfp4"]
    tensors["swizzled.weight"] = MXTensor.to_mx(
        weight(130, 32), element, 32, is_swizzled_scales=True
    )
    tensors["nvfp4.weight"] = nvfp4(34, 80, swizzled=True)
    save(folder, None, {name: tensor.dequantize(torch.float32) for name, tensor in tensors.items()})
    stored, metadata = flatten_tensor_state_dict(tensors)
    save_file(stored, folder / "model/model.safetensors", metadata)


def write_quark_and_modelopt(folder: Path) -> None:
    tensor = nvfp4(3, 64)
    nvidia = {"a.weight": raw(tensor.qdata), "a.weight_scale": tensor.scale}
    nvidia |= {"a.weight_scale_2": tensor.per_tensor_scale, "a.input_scale": torch.tensor(1.0)}
    expected = {"a.weight": tensor.dequantize(torch.float32)}
    save(folder / "modelopt", nvidia, expected, {})
    description = json.dumps({"quantization": {"quant_algo": "NVFP4", "group_size": 16}})
    (folder / "modelopt/model/hf_quant_config.json").write_text(description + "\n")

    stored = dict(nvidia)
    for module, name in [("b", "mxfp6-e2m3"), ("c", "mxfp6-e3m2")]:
        key = f"{module}.weight"
        stored[key], stored[f"{key}_scale"], expected[key] = blocks(name, 3, 64)
    config = {
        "quant_method": "quark",
        "global_quant_config": {"weight": {"dtype": "fp6_e2m3"}},
        "layer_quant_config": {
            "a": {"weight": [{"dtype": "fp4"}, {"dtype": "fp8_e4m3"}]},
            "c*": {"weight": {"dtype": "fp6_e3m2"}},
        },
    }
    save(folder / "quark", stored, expected, {"quantization_config": config})


def write_deepseek_and_minimax(folder: Path) -> None:
    elements, scales, values = blocks("mxfp4", 3, 64)
    tiled, tile_scales = weight(40, 72).to(torch.float8_e4m3fn), torch.rand(2, 3)
    spread = tile_scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[:40, :72]
    stored = {"w1.weight": elements.view(torch.int8), "w1.scale": scales.view(torch.float8_e8m0fnu)}
    expected = {"w1.weight": values, "wo.weight": tiled.float() * spread}
    config = {"quant_method": "fp8", "weight_block_size": [32, 32], "expert_dtype": "fp4"}
    tiles = {"wo.weight": tiled, "wo.weight_scale_inv": tile_scales}
    save(folder / "deepseek", stored | tiles, expected, {"quantization_config": config})

    typed = {"w1": elements.view(torch.float4_e2m1fn_x2), "w1_scale": stored["w1.scale"]}
    save(folder / "safetensors", typed, {"w1": values})

    elements, scales, values = blocks("mxfp8-e4m3", 3, 64)
    config = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    stored = {"w.weight": elements, "w.weight_scale_inv": scales}
    save(folder / "minimax", stored, {"w.weight": values}, {"quantization_config": config})


def write_gguf(folder: Path) -> None:
    types, source = gguf.GGMLQuantizationType, weight(3, 64).float().numpy()
    packed = {kind: gguf.quantize(source, kind) for kind in (types.MXFP4, types.Q8_0)}
    packed[types.NVFP4] = np.random.default_rng(0).integers(0, 256, (3, 36), np.uint8)
    packed[types.NVFP4][:, :4] %= 0x7F
    expected = {f"{k.name}.weight": torch.tensor(gguf.dequantize(v, k)) for k, v in packed.items()}
    expected["NVFP4.weight"] *= 0.25
    save(folder, None, expected)
    writer = gguf.GGUFWriter(folder / "model/model.gguf", "llama")
    for kind, data in packed.items():
        writer.add_tensor(f"{kind.name}.weight", data, raw_dtype=kind)
    writer.add_tensor("NVFP4.scale", np.array([0.25], np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_comfyui(folder: Path) -> None:
    """One layer is in the header's list, and the others have a tensor that describes them."""
    stored: Tensors = {}
    expected: Tensors = {}
    for module, name, layout, shape in [
        ("a", "nvfp4", "TensorCoreNVFP4Layout", (130, 72)),
        ("b", "mxfp8", "TensorCoreMXFP8Layout", (5, 40)),
        ("c", "float8_e4m3fn", "TensorCoreFP8Layout", (3, 8)),
    ]:
        tensor = QuantizedTensor.from_float(weight(*shape).float(), layout)
        parts = tensor.state_dict(f"{module}.weight")
        stored |= {k: raw(v) if v.dtype == torch.float8_e8m0fnu else v for k, v in parts.items()}
        stored[f"{module}.bias"] = weight(shape[0])
        # Nothing in the file tells the columns from their padding.
        padding = tensor.padded_shape[1] - shape[1]
        expected[f"{module}.weight"] = torch.nn.functional.pad(tensor.dequantize(), (0, padding))
        if module != "a":
            settings = json.dumps({"format": name}).encode()
            stored[f"{module}.comfy_quant"] = torch.tensor(list(settings), dtype=torch.uint8)
    stored["a.input_scale"] = torch.tensor(0.5)
    save(folder, None, expected)
    listing = json.dumps({"format_version": "1.0", "layers": {"a": {"format": "nvfp4"}}})
    save_file(stored, folder / "model/model.safetensors", {"_quantization_metadata": listing})


WRITERS: dict[str, Callable[[Path], None]] = {
    "gpt-oss": lambda root: write_gpt_oss(root / "layouts"),
    "mlx": lambda root: write_mlx(root / "layouts/mlx"),
    "torchao": lambda root: write_torchao(root / "layouts/torchao"),
    "quark-and-modelopt": lambda root: write_quark_and_modelopt(root / "layouts"),
    "deepseek-and-minimax": lambda root: write_deepseek_and_minimax(root / "layouts"),
    "gguf": lambda root: write_gguf(root / "layouts/gguf"),
    "comfyui": lambda root: write_comfyui(root / "layouts/comfyui"),
    **{
        f"ct-{name}": partial(write_compressed_tensors, name=name)
        for name in ["mxfp4", "mxfp6", "mxfp8", "nvfp4"]
    },
}
