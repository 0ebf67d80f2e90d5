"""Perplexity and KL divergence of one fixture against another, as transformers computes them."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

WINDOWS, WINDOW = 2, 512


def write(root: Path) -> None:
    reference = root / "models/llama"
    text = (root / "text.txt").read_text("utf-8")
    ids = Tokenizer.from_file(str(reference / "tokenizer.json")).encode(text).ids
    tokens = torch.tensor(ids[: WINDOWS * WINDOW]).view(WINDOWS, WINDOW)
    original = AutoModelForCausalLM.from_pretrained(reference)
    quantized = AutoModelForCausalLM.from_pretrained(
        root / "layouts/ct-mxfp4/model",
        quantization_config=CompressedTensorsConfig(dequantize=True),
    )
    with torch.no_grad():
        first, second = (model.float()(tokens, labels=tokens) for model in (original, quantized))
    p, q = (output.logits[:, :-1].double().log_softmax(-1) for output in (first, second))
    scores = {
        "ppl_original": float(first.loss.exp()),
        "ppl": float(second.loss.exp()),
        "kl": float((p.exp() * (p - q)).sum(-1).mean()),
        "top1": float((p.argmax(-1) == q.argmax(-1)).double().mean()),
    }
    (root / "models/scores.json").write_text(json.dumps(scores, indent=2) + "\n")
