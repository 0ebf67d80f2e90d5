# /// script
# dependencies = ["llmcompressor==0.15.0"]
# ///
"""Quantizes a model with llm-compressor.

Given a text, it uses GPTQ on as many tokens as microscale takes by default; else it rounds.
It pins other versions than the other scripts do, so it has an environment of its own.
Usage: uv run scripts/llm_compressor.py MODEL OUT SCHEME [TEXT]
The scheme BLACKWELL has the formats of `--gpu blackwell`.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS = 30
WINDOW_LEN = 512


def windows(tokenizer: Any, text: Path) -> Dataset:
    tokens = tokenizer(text.read_text("utf-8"), add_special_tokens=False).input_ids
    starts = [index * (len(tokens) - WINDOW_LEN) // WINDOWS for index in range(WINDOWS)]
    return Dataset.from_dict({"input_ids": [tokens[at : at + WINDOW_LEN] for at in starts]})


def formats(scheme: str) -> dict[str, Any]:
    if scheme != "BLACKWELL":
        return {"targets": "Linear", "scheme": scheme}
    groups = {"FP8_DYNAMIC": r"re:.*self_attn\..*_proj$", "NVFP4": r"re:.*mlp\..*_proj$"}
    return {
        "config_groups": {name: preset_name_to_scheme(name, [groups[name]]) for name in groups},
        "kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor"},
    }


def main(source: str, out: str, scheme: str, text: str | None = None) -> None:
    tokenizer = AutoTokenizer.from_pretrained(source)
    method = GPTQModifier if text else QuantizationModifier
    oneshot(
        model=AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32 if text else "auto"),
        processor=tokenizer,
        dataset=windows(tokenizer, Path(text)) if text else None,
        recipe=method(**formats(scheme), ignore=["lm_head", "re:.*router.*"]),
        num_calibration_samples=WINDOWS,
        max_seq_length=WINDOW_LEN,
        output_dir=out,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
