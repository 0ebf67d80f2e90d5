"""Pipelines and models of diffusers, run by diffusers."""

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torchao.utils import TorchAOBaseTensor

import microscale as ms
from support import contents, run_next_line

HEADS = {"attention_head_dim": 32, "num_attention_heads": 2}
FLUX = HEADS | {"num_layers": 1, "num_single_layers": 1, "axes_dims_rope": [8, 12, 12]}


def flux():
    return diffusers.FluxTransformer2DModel(
        in_channels=16, joint_attention_dim=64, pooled_projection_dim=64, **FLUX
    )


@pytest.fixture(scope="module")
def pipeline():
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({"<pad>": 0, "a": 1, "cat": 2}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", model_max_length=8
    )
    clip = transformers.CLIPTextConfig(
        vocab_size=4, hidden_size=64, intermediate_size=64, num_hidden_layers=1, eos_token_id=2
    )
    t5 = transformers.T5Config(vocab_size=4, d_model=64, d_kv=8, d_ff=64, num_layers=1)
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=[32], shift_factor=0.1),
        text_encoder=transformers.CLIPTextModel(clip),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        transformer=flux(),
    )


def load(folder):
    return diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.bfloat16)


def image(pipe):
    options = {"height": 8, "width": 8, "num_inference_steps": 2, "max_sequence_length": 8}
    generator = torch.Generator().manual_seed(0)
    return pipe("a cat", generator=generator, output_type="pt", **options).images.float()


def is_packed(model):
    return any(isinstance(entry, TorchAOBaseTensor) for entry in model.parameters())


def test_a_pipeline_gives_one_image_quantized_and_decoded_again(tmp_path, pipeline):
    source, out, plain = (tmp_path / name for name in ["source", "out", "plain"])
    pipeline.save_pretrained(source)
    report = ms.quantize_checkpoint(source, out)
    assert (report.layout, report.loaded_by) == ("torchao", ["diffusers"])
    assert report.copied_components == ["text_encoder", "text_encoder_2", "vae"]
    for name in [*report.copied_components, "scheduler", "tokenizer", "model_index.json"]:
        assert contents(out / name) == contents(source / name)

    pipe = run_next_line(report)["pipe"]
    assert is_packed(pipe.transformer) and not is_packed(pipe.text_encoder_2)
    decoded = run_next_line(ms.dequantize_checkpoint(out, plain))["pipe"]
    assert not is_packed(decoded.transformer)
    assert torch.equal(image(pipe), image(decoded))
    assert 0 < (image(pipe) - image(load(source))).abs().mean() < 0.02


def test_text_encoders_are_quantized_on_request_from_sharded_variants(tmp_path, pipeline):
    source, out, plain = (tmp_path / name for name in ["source", "out", "plain"])
    pipeline.save_pretrained(source, variant="fp16", max_shard_size="100KB")
    ms.quantize_checkpoint(source, out, set={"text_encoder*": "nvfp4"}, max_shard_size="40KB")
    ms.dequantize_checkpoint(out, plain)
    assert not list(out.rglob("*fp16*"))
    pipe = load(out)
    assert all(map(is_packed, [pipe.transformer, pipe.text_encoder, pipe.text_encoder_2]))
    assert torch.equal(image(pipe), image(load(plain)))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "mxfp8-e5m2"])
def test_mx_weights_arrive_exactly_and_their_inputs_are_rounded(tmp_path, pipeline, format):
    source, out, plain = (tmp_path / name for name in ["source", "out", "plain"])
    pipeline.save_pretrained(source)
    with pytest.warns(UserWarning, match="rounds the inputs"):
        pipe = run_next_line(ms.quantize_checkpoint(source, out, format))["pipe"]
    ms.dequantize_checkpoint(out, plain)
    expected = load_file(plain / "transformer/diffusion_pytorch_model.safetensors")
    for name, found in pipe.transformer.state_dict().items():
        assert torch.equal(found.dequantize().bfloat16(), expected[name].bfloat16())
    assert (image(pipe) - image(load(plain))).abs().mean() < 0.01


def noise(*shape):
    return torch.randn(shape).bfloat16()


def sd3():
    sizes = {"joint_attention_dim": 32, "caption_projection_dim": 64, "pooled_projection_dim": 32}
    model = diffusers.SD3Transformer2DModel(sample_size=4, num_layers=2, **HEADS, **sizes)
    return model, noise(1, 16, 4, 4), {"pooled_projections": noise(1, 32)}


def wan():
    model = diffusers.WanTransformer3DModel(text_dim=32, ffn_dim=64, num_layers=1, **HEADS)
    return model, noise(1, 16, 1, 4, 4), {}


def qwen_image():
    model = diffusers.QwenImageTransformer2DModel(
        num_layers=1, joint_attention_dim=32, axes_dims_rope=(8, 12, 12), **HEADS
    )
    return model, noise(1, 4, 64), {"img_shapes": [(1, 2, 2)]}


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
    )
    return model, noise(1, 4, 8, 8), {}


@pytest.mark.filterwarnings("ignore:torchao rounds")
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("make", [sd3, wan, qwen_image, unet])
def test_other_denoisers_compute_what_they_decode_to(tmp_path, make, format):
    source, out, plain = (tmp_path / name for name in ["source", "out", "plain"])
    model, latents, more = make()
    model.save_pretrained(source)
    report = ms.quantize_checkpoint(source, out, format)
    assert report.engines[0].was_run
    packed = [tensor.name for tensor in report.tensors if tensor.format]
    assert all("block" in name.split(".")[0] and "norm" not in name for name in packed)

    inputs = {"encoder_hidden_states": noise(1, 3, 32), "timestep": torch.ones(1), **more}
    reports = [report, ms.dequantize_checkpoint(out, plain)]
    with torch.no_grad():
        found, expected = (run_next_line(entry)["model"](latents, **inputs)[0] for entry in reports)
    tolerance = 0 if format == "nvfp4" else 0.03
    assert (found - expected).norm() <= tolerance * expected.norm()
