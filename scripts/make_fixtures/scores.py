"""Perplexity and KL divergence of fixtures against their original, by transformers."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

WINDOWS, WINDOW = 8, 128
DYNAMIC = {"type": "float", "symmetric": True, "dynamic": True}
BLOCKS = DYNAMIC | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
# Each has a fixture, and what its config is made to declare for activations.
CASES = {
    "weights alone": ("ct-mxfp4", None),
    "mxfp4 inputs": ("ct-mxfp8", BLOCKS | {"num_bits": 4}),
    "mxfp6 inputs": ("ct-mxfp8", BLOCKS | {"num_bits": 6}),
    "mxfp8 inputs": ("ct-mxfp8", BLOCKS | {"num_bits": 8}),
    "fp8 tokens": ("ct-mxfp8", DYNAMIC | {"num_bits": 8, "strategy": "token"}),
}


def load(fixture: Path, inputs: dict[str, Any] | None) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = shutil.copytree(fixture, Path(folder), dirs_exist_ok=True) / "config.json"
        config = json.loads(path.read_text("utf-8"))
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = inputs
        path.write_text(json.dumps(config), "utf-8")
        model = AutoModelForCausalLM.from_pretrained(folder)
    # The first call decodes the weights. Decoding while loading would stop rounding the inputs.
    model(torch.zeros(1, 1, dtype=torch.long))
    return torch.nn.Module.float(model)


@torch.no_grad()
def write(root: Path) -> None:
    reference = root / "models/llama"
    text = (root / "text.txt").read_text("utf-8")
    ids = Tokenizer.from_file(str(reference / "tokenizer.json")).encode(text).ids
    tokens = torch.tensor(ids[: WINDOWS * WINDOW]).view(WINDOWS, WINDOW)
    first = AutoModelForCausalLM.from_pretrained(reference).float()(tokens, labels=tokens)
    cases = {}
    for name, (fixture, inputs) in CASES.items():
        second = load(root / "layouts" / fixture / "model", inputs)(tokens, labels=tokens)
        p, q = (output.logits[:, :-1].double().log_softmax(-1) for output in (first, second))
        scores = {
            "ppl_original": float(first.loss.exp()),
            "ppl": float(second.loss.exp()),
            "kl": float((p.exp() * (p - q)).sum(-1).mean()),
            "top1": float((p.argmax(-1) == q.argmax(-1)).double().mean()),
        }
        cases[name] = {"fixture": fixture, "inputs": inputs, "scores": scores}
    (root / "models/scores.json").write_text(json.dumps(cases, indent=2) + "\n")
