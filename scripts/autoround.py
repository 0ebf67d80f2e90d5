# /// script
# dependencies = ["auto-round==0.16.1"]
# ///
"""Rounds a model's weights to MXFP4 with AutoRound, and saves their values as a dense checkpoint.

The effort is its default: 200 steps a layer, in batches of 8 of 128 windows. Only the windows are
shorter than its 2048 tokens, which would take most of a day on a CPU.
Usage: uv run scripts/autoround.py MODEL OUT TEXT
"""

import sys
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOWS = 128
WINDOW_LEN = 512


def main(source: str, out: str, text: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(Path(text).read_text("utf-8"), add_special_tokens=False).input_ids
    starts = [index * (len(tokens) - WINDOW_LEN) // WINDOWS for index in range(WINDOWS)]
    model, _ = AutoRound(
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        tokenizer,
        scheme="MXFP4",
        act_bits=16,
        dataset=[torch.tensor([tokens[at : at + WINDOW_LEN]]) for at in starts],
        seqlen=WINDOW_LEN,
        device_map="cpu",
        # Most processors only emulate bf16.
        amp=False,
    ).quantize()
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
