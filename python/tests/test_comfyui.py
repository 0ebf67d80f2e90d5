"""ComfyUI's layout, against comfy-kitchen, which is what ComfyUI decodes with."""

import json

import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor, get_layout_class
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import microscale as ms

LAYOUTS = {"nvfp4": "TensorCoreNVFP4Layout", "mxfp8": "TensorCoreMXFP8Layout"}
# The first of each pair is quantized, and the second stays dense.
FLUX = (
    {
        "double_blocks.0.img_attn.qkv": (300, 100),
        "double_blocks.0.txt_mlp.2": (100, 401),
        "single_blocks.0.linear1": (1301, 520),
        "single_blocks.0.linear2": (128, 64),
    },
    {
        "img_in": (100, 64),
        "txt_in": (100, 96),
        "vector_in.in_layer": (100, 64),
        "time_in.out_layer": (100, 100),
        "double_blocks.0.img_mod.lin": (600, 100),
        "final_layer.linear": (64, 100),
    },
)
WAN = (
    {
        "model.diffusion_model.blocks.0.self_attn.q": (75, 75),
        "model.diffusion_model.blocks.0.ffn.0": (129, 17),
        "model.diffusion_model.blocks.1.ffn.2": (3, 300_001),
    },
    {
        "model.diffusion_model.patch_embedding": (75, 16, 1, 2, 2),
        "model.diffusion_model.time_embedding.0": (75, 64),
        "model.diffusion_model.time_projection.1": (450, 75),
        "model.diffusion_model.head.head": (64, 75),
        "vae.decoder.mid.attn_1.q": (64, 64),
    },
)


def random_weights(shapes):
    return {f"{name}.weight": torch.randn(shape).bfloat16() for name, shape in shapes.items()}


def decoded_as_comfyui_does(stored, module, shape):
    format = json.loads(stored[f"{module}.comfy_quant"].numpy().tobytes())["format"]
    scales = stored[f"{module}.weight_scale"]
    if format == "nvfp4":
        parts = {"scale": stored[f"{module}.weight_scale_2"], "block_scale": scales}
    else:
        parts = {"scale": scales.view(torch.float8_e8m0fnu)}
    layout = get_layout_class(LAYOUTS[format])
    settings = layout.Params(**parts, orig_dtype=torch.float32, orig_shape=shape)
    return QuantizedTensor(stored[f"{module}.weight"], LAYOUTS[format], settings).dequantize()


@pytest.mark.parametrize("format", LAYOUTS)
@pytest.mark.parametrize("packed, dense", [FLUX, WAN])
def test_comfy_kitchen_decodes_our_files_to_our_values(tmp_path, format, packed, dense):
    source, out = tmp_path / "source.safetensors", tmp_path / "out.safetensors"
    weights = random_weights(packed | dense)
    save_file(weights, source, {"modelspec.title": "mine"})
    report = ms.quantize_checkpoint(source, out, format, layout="comfyui")
    assert report.loaded_by == ["ComfyUI"]

    stored, ours = load_file(out), ms.open(out)
    with safe_open(out, "pt") as file:
        metadata = file.metadata()
    assert metadata["modelspec.title"] == "mine"
    assert json.loads(metadata["_quantization_metadata"])["layers"].keys() == packed.keys()
    for module, shape in packed.items():
        name = f"{module}.weight"
        expected = torch.from_numpy(ours.array(name))
        assert torch.equal(decoded_as_comfyui_does(stored, module, shape), expected)
        rule = {"mxfp8": "mse"}.get(format)
        assert ours.tensor(name) == ms.quantize(weights[name], format, scale_rule=rule)
        theirs = QuantizedTensor.from_float(weights[name], LAYOUTS[format]).state_dict(name)
        assert all(stored[key].shape == part.shape for key, part in theirs.items())
    for name in random_weights(dense):
        assert torch.equal(stored[name], weights[name])


@pytest.mark.parametrize("format", LAYOUTS)
def test_we_decode_comfy_kitchens_files_to_its_values(tmp_path, format):
    weights = random_weights(FLUX[0] | WAN[0])
    tensors = {
        k: QuantizedTensor.from_float(v.float(), LAYOUTS[format]) for k, v in weights.items()
    }
    stored = {k: v for name, entry in tensors.items() for k, v in entry.state_dict(name).items()}
    layers = {name.removesuffix(".weight"): {"format": format} for name in tensors}
    path = tmp_path / "theirs.safetensors"
    save_file(stored, path, {"_quantization_metadata": json.dumps({"layers": layers})})

    for name, tensor in tensors.items():
        found = torch.from_numpy(ms.open(path).array(name))
        rows, columns = tensor.shape
        assert torch.equal(found[:rows, :columns], tensor.dequantize())
        assert not found[rows:].any() and not found[:, columns:].any()
