"""Quantizes real models, loads them in the programs that they are meant for, and compares values.

Usage: scripts/run cross_check TEXT [CHECK ...]. TEXT is prose that the models do not know by heart,
such as WikiText-2: on a licence, llama.cpp's 8-bit activations alone move perplexity by 2%.
"""

import math
import re
import shlex
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import peft
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from tools import download, microscale, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(sys.argv[1])


def expect(holds: object, what: str) -> None:
    print("ok    " if holds else "FAILED", what, flush=True)
    if not holds:
        raise SystemExit(1)


def quantize(work: Path, source: object, *options: str) -> tuple[Path, Path]:
    """The quantized model, and what microscale decodes it to."""
    packed, plain = work / ("packed.gguf" if "gguf" in options else "packed"), work / "plain"
    microscale("quantize", source, packed, "--force", *options)
    microscale("dequantize", packed, plain, "--force", "--dtype", "bf16", "--to-transformers")
    return packed, plain


def load(folder: Path, kind: Any = AutoModelForCausalLM, **options: Any) -> Any:
    return kind.from_pretrained(folder, **{"dtype": torch.bfloat16} | options).eval()


def tokens_of(folder: Path, count: int) -> Any:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return torch.tensor([tokenizer.encode(TEXT.read_text()[:20_000]).ids[:count]])


def divergence(expected: Any, found: Any) -> float:
    p, q = expected.float().log_softmax(-1), found.float().log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


def same_weights(packed: Path, plain: Path, kind: Any, tolerance: float = 0) -> bool:
    found = load(
        packed, kind, quantization_config=CompressedTensorsConfig(dequantize=True)
    ).state_dict()
    expected = load(plain, kind).state_dict()
    return all(torch.allclose(found[key], value, tolerance, 0) for key, value in expected.items())


def compressed_tensors(work: Path) -> None:
    mix = ["--set", "*.down_proj=mxfp8", "--set", "*.q_proj=mxfp6", "--keep", "*.0.mlp.*"]
    for options in [["--format", name] for name in ("mxfp4", "mxfp6", "mxfp8", "nvfp4")] + [mix]:
        packed, plain = quantize(work, MODEL, *options)
        # transformers rounds NVFP4's scales to bf16 before it multiplies.
        tolerance = 2**-6 * ("nvfp4" in options)
        # Its `dequantize=True` decodes every layer as the first group, so a mix is only run.
        same = options is mix or same_weights(packed, plain, AutoModelForCausalLM, tolerance)
        tokens = tokens_of(plain, 24)
        kl = divergence(load(plain)(tokens).logits, load(packed)(tokens).logits)
        expect(same and kl < 0.01, f"transformers, {' '.join(options)}: KL {kl:.5f}")
    packed, plain = quantize(work, MODEL, "--format", "mxfp8", "--dynamic-activations")
    kl = divergence(load(plain)(tokens).logits, load(packed)(tokens).logits)
    expect(0 < kl < 0.1, f"transformers, dynamic activations: KL {kl:.5f}")


def mlx(work: Path) -> None:
    for source, *options in (
        [MODEL, "--format", "nvfp4"],
        [MODEL, "--set", "*.down_proj=mxfp8", "--set", "*embed*=mxfp8"],
        [MIXTURE],
        ["ibm-granite/granite-4.0-350m"],
    ):
        packed, plain = quantize(work, source, "--layout", "mlx", *options)
        kl = divergence_of_mlx_lm(packed, plain)
        expect(kl < 0.001, f"mlx-lm, {' '.join([source, *options])}: KL {kl:.5f}")


def divergence_of_mlx_lm(packed: Path, plain: Path) -> float:
    tokens, model = tokens_of(plain, 16), mlx_lm.load(str(packed))[0]
    model.set_dtype(mx.float32)
    found = torch.tensor(np.array(model(mx.array(tokens.numpy()))))
    return divergence(load(plain, dtype=torch.float32)(tokens).logits, found)


def perplexity_in_llama_cpp(model: Path) -> float:
    sizes = ["-c", 256, "-b", 256, "--chunks", 4]
    printed = run("llama-perplexity", "-m", model, "-f", TEXT, *sizes)
    return float(re.findall(r"PPL = ([\d.]+)", printed)[0])


def perplexity_in_transformers(folder: Path) -> float:
    """llama-perplexity scores the second half of each chunk."""
    tokens = tokens_of(folder, 1024).view(4, 256)
    logits = load(folder, dtype=torch.float32)(tokens).logits[:, 128:-1].flatten(0, 1)
    return math.exp(torch.nn.functional.cross_entropy(logits, tokens[:, 129:].flatten()))


def llama_cpp(work: Path) -> None:
    for source, name in [(MODEL, "mxfp4"), (MODEL, "nvfp4"), (MODEL, "mxint8"), (MIXTURE, "mxfp4")]:
        packed, plain = quantize(work, source, "--layout", "gguf", "--format", name)
        found, expected = perplexity_in_llama_cpp(packed), perplexity_in_transformers(plain)
        expect(
            abs(found / expected - 1) < 0.02,
            f"llama.cpp, {source}, {name}: perplexity {found:.3f}, transformers {expected:.3f}",
        )


def families(work: Path) -> None:
    for name in (
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        "google/vit-base-patch16-224",
        "openai/whisper-tiny",
    ):
        packed, plain = quantize(work, name)
        kind = getattr(
            transformers, transformers.AutoConfig.from_pretrained(plain).architectures[0]
        )
        original, rounded = load(download(name), kind), load(plain, kind)
        sizes = [
            (
                entry.weight.numel(),
                not torch.equal(entry.weight, rounded.get_submodule(path).weight),
            )
            for path, entry in original.named_modules()
            if isinstance(entry, torch.nn.Linear) and entry is not original.get_output_embeddings()
        ]
        share = sum(size for size, changed in sizes if changed) / sum(size for size, _ in sizes)
        if "t5" not in name:
            _, notes = kind.from_pretrained(packed, output_loading_info=True)
            expect(not notes["missing_keys"], f"transformers, {name}: loads packed")
        expect(
            same_weights(packed, plain, kind) and share > 0.9,
            f"transformers, {name}: same weights, {share:.1%} of linear ones quantized",
        )


def sentence_transformers(work: Path) -> None:
    name = "intfloat/e5-small-v2"
    texts = [f"query: {line}" for line in TEXT.read_text().splitlines() if len(line) > 80][:64]
    report = microscale("quantize", name, work / "packed", "--format", "mxfp8")
    variables: dict[str, Any] = {}
    exec(shlex.split(report["next_command"])[-1], variables)
    models = [variables["model"], SentenceTransformer(str(download(name)))]
    found, expected = (model.encode(texts, normalize_embeddings=True) for model in models)
    lowest = (found * expected).sum(-1).min()
    expect(lowest > 0.99, f"sentence-transformers, {name}: lowest cosine {lowest:.5f}")


def lora(work: Path) -> None:
    base = load(download("HuggingFaceTB/SmolLM2-135M"), dtype=torch.float32)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(base, config)
    torch.manual_seed(0)
    for parameter in filter(lambda entry: entry.requires_grad, model.parameters()):
        parameter += 0.02 * torch.randn_like(parameter)
    model.save_pretrained(work / "adapter")
    model.merge_and_unload().save_pretrained(work / "merged")
    for name in ("mxfp4", "mxfp8", "nvfp4"):
        stored = []
        for source in ("adapter", "merged"):
            out = work / f"{source}-{name}"
            microscale("quantize", work / source, out, "--format", name, "--dtype", "bf16")
            tensors = sorted(load_file(out / "model.safetensors").items())
            stored.append(torch.cat([entry.flatten().view(torch.uint8) for _, entry in tensors]))
        # The sums of products run in another order, which can move a value across a tie.
        share = (stored[0] != stored[1]).float().mean()
        expect(share < 1e-5, f"PEFT's merge, {name}: {share:.1e} of the bytes differ")


def spec(work: Path) -> None:
    decoder: dict[str, Any] = {}
    exec(re.findall(r"```python\n(.*?)```", Path("SPEC.md").read_text(), re.DOTALL)[0], decoder)
    frozen = "fixtures/native/v1.safetensors"
    microscale("dequantize", frozen, work / "plain.safetensors", "--dtype", "f32")
    found, expected = decoder["read_native"](frozen), load_file(work / "plain.safetensors")
    expect(
        all(np.array_equal(found[name], values) for name, values in expected.items()),
        f"the decoder in SPEC.md: {len(found)} tensors",
    )


def ggml(work: Path) -> None:
    source, kind = download("HuggingFaceTB/SmolLM2-135M"), gguf.GGMLQuantizationType.MXFP4
    run(
        "cargo",
        "run",
        "--example",
        "round_like_ggml",
        "--no-default-features",
        source,
        work / "m.safetensors",
    )
    microscale("dequantize", work / "m.safetensors", work / "plain.safetensors", "--dtype", "f32")
    original, found = load_file(source / "model.safetensors"), load_file(work / "plain.safetensors")
    expected = (
        gguf.dequantize(gguf.quantize(original[name].float().numpy(), kind), kind) for name in found
    )
    expect(
        all(map(np.array_equal, expected, found.values())), f"ggml's rounding: {len(found)} tensors"
    )


CHECKS: list[Callable[[Path], None]] = [
    spec,
    compressed_tensors,
    mlx,
    llama_cpp,
    families,
    sentence_transformers,
    lora,
    ggml,
]

if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    by_name = {check.__name__: check for check in CHECKS}
    for chosen in sys.argv[2:] or by_name:
        with tempfile.TemporaryDirectory() as folder:
            by_name[chosen](Path(folder))
