"""Runs every command and Python example of the docs and of `--help`, on real and tiny models.

Usage: scripts/run check_docs, after `scripts/run pip install -e .`.
`cargo test` runs the Rust examples, and pytest those of the pages on Python.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import diffusers
import transformers

from tools import binary, run

PAGES = [Path("README.md"), *sorted(Path("docs").rglob("*.md"))]
# These would install or test the checkout anew, start a server, or take ten minutes.
NOT_RUN = ("cargo install", "pip install", "cargo test", "vllm serve", "ollama", "llama-mtmd-cli")


def blocks(page: Path, languages: str) -> list[str]:
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(), re.DOTALL | re.M)


def lines_of(page: Path) -> Iterator[str]:
    for block in blocks(page, "sh"):
        yield from (line for line in block.splitlines() if not line.startswith(NOT_RUN))
    for block in blocks(page, "console"):
        yield from re.findall(r"^\$ (.*)", block, re.M)


def lines_of_help() -> Iterator[str]:
    for command in re.findall(r"^  (\w+)  ", run(binary(), "--help"), re.M):
        examples = run(binary(), "help", command).partition("\nExample")[2]
        yield from (line.strip() for line in examples.splitlines()[1:])


def save_pipeline(folder: Path) -> None:
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "axes_dims_rope": [8, 12, 12]}
    clip = transformers.CLIPTextConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes),
        text_encoder=transformers.CLIPTextModel(clip),
        **dict.fromkeys(["scheduler", "vae", "text_encoder_2", "tokenizer", "tokenizer_2"]),
    ).save_pretrained(folder)


def prepare(folder: Path) -> None:
    """What the examples take for granted."""
    shutil.copytree("fixtures", folder / "fixtures")
    shutil.copytree("fixtures/models/llama", folder / "model")
    shutil.copytree("fixtures/lora/adapter", folder / "lora")
    (folder / "sample.txt").write_text("".join(page.read_text() for page in PAGES))
    shutil.copy("fixtures/trained/held-out.txt", folder)
    save_pipeline(folder / "pipeline")
    denoiser = folder / "pipeline/transformer/diffusion_pytorch_model.safetensors"
    shutil.copy(denoiser, folder / "flux.safetensors")
    for example in blocks(Path("docs/sizes.md"), "json"):
        (folder / "recipe.json").write_text(example)


def check(folder: Path, *command: str) -> None:
    print(command[-1].strip().splitlines()[0], flush=True)
    path = f"{Path(binary()).resolve().parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, stdout=subprocess.DEVNULL, check=True
    )


def check_line(folder: Path, line: str) -> None:
    """Several examples write to one place, so what an earlier one left there is removed."""
    words = line.split()
    if words[0] == "microscale" and words[1] in ("quantize", "dequantize", "convert"):
        for out in list(folder.glob(words[3].strip("'").replace("{bits}", "[0-9]*"))):
            shutil.rmtree(out) if out.is_dir() else out.unlink()
    check(folder, "bash", "-c", line)


def main(folder: Path) -> None:
    prepare(folder)
    for page in set(PAGES) - {Path("docs/python.md")}:
        for example in blocks(page, "python"):
            check(folder, sys.executable, "-c", example)
    for line in [*(line for page in PAGES for line in lines_of(page)), *lines_of_help()]:
        check_line(folder, line)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
