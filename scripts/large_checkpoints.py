"""Quantizes generated checkpoints of many bytes and of many tensors, and inspects the results.

Usage: scripts/run large_checkpoints. It needs GNU time, and 20 GB for temporary files.
"""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

from tools import binary, print_table, run

PROJECTIONS = ["gate_proj", "up_proj", "down_proj"]


class Case(NamedTuple):
    """A mixture of experts, with a shard for each layer."""

    layers: int
    experts: int
    width: int
    format: str = "mxfp4"


CASES = {
    "1.4 GB": Case(1, 14, 4096),
    "14 GB": Case(10, 14, 4096),
    "50,000 tensors": Case(10, 1667, 32),
    "500,000 tensors": Case(100, 1667, 32),
    "500,000 tensors, to NVFP4": Case(100, 1667, 32, "nvfp4"),
}


def generate(folder: Path, case: Case) -> None:
    values = torch.randn(case.width, case.width).bfloat16()
    weight_map: dict[str, str] = {}
    for layer in range(case.layers):
        file = f"model-{layer + 1:05}-of-{case.layers:05}.safetensors"
        names = [
            f"model.layers.{layer}.mlp.experts.{expert}.{projection}.weight"
            for expert in range(case.experts)
            for projection in PROJECTIONS
        ]
        save_file({name: values.clone() for name in names}, folder / file)
        weight_map |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_moe"}))


def timed(*arguments: str) -> list[str]:
    with tempfile.NamedTemporaryFile("r") as figures:
        run("time", "-o", figures.name, "-f", "%e %M", binary(), *arguments)
        seconds, kibibytes = map(float, figures.read().split())
    return [f"{seconds:.1f}", f"{kibibytes / 1024:.0f}"]


def quantize_and_inspect(source: str, out: str, *options: str) -> list[str]:
    run("sync")
    return timed("quantize", source, out, *options) + timed("inspect", out)


def measure(case: Case) -> list[str]:
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as out:
        generate(Path(source), case)
        return quantize_and_inspect(source, out, "--format", case.format)


def measure_denoiser() -> list[str]:
    """One file of Flux's widest matrices."""
    values = torch.randn(21504, 3072).bfloat16()
    size, count = values.nbytes, 91
    header = {
        f"single_blocks.{block}.linear1.weight": {
            "dtype": "BF16",
            "shape": values.shape,
            "data_offsets": [block * size, (block + 1) * size],
        }
        for block in range(count)
    }
    # safetensors would want them all in memory.
    text = json.dumps(header).encode()
    with tempfile.TemporaryDirectory() as folder:
        source, out = f"{folder}/source.safetensors", f"{folder}/out.safetensors"
        with open(source, "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.writelines([values.view(torch.uint8).numpy().data] * count)
        return quantize_and_inspect(source, out, "--layout", "comfyui", "--format", "nvfp4")


if __name__ == "__main__":
    rows = [[name, *measure(case)] for name, case in CASES.items()]
    rows.append(["One 12 GB file, to ComfyUI's NVFP4", *measure_denoiser()])
    print_table(["Source", "`quantize`, s", "Peak MiB", "`inspect` of that, s", "Peak MiB"], rows)
