"""Quantizes generated checkpoints of many bytes and of many tensors, and a tenth of each.

Usage: scripts/run large_checkpoints. It needs GNU time, and 20 GB for temporary files.
"""

import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tools import binary, print_table, run

# Shards, tensors in each, and their shape.
CASES = {
    "1.4 GB": (1, 21, (8192, 4096)),
    "14 GB": (10, 21, (8192, 4096)),
    "10,000 tensors": (1, 10_000, (32, 64)),
    "100,000 tensors": (10, 10_000, (32, 64)),
}


def generate(folder: Path, shards: int, count: int, shape: tuple[int, int]) -> None:
    values = torch.randn(shape).bfloat16()
    weight_map: dict[str, str] = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        names = [f"model.layers.{shard}.mlp.experts.{n}.up_proj.weight" for n in range(count)]
        save_file({name: values.clone() for name in names}, folder / file)
        weight_map |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text("{}")


def measure(shards: int, count: int, shape: tuple[int, int]) -> list[str]:
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as out:
        generate(Path(source), shards, count, shape)
        run("sync")
        timed = run("time", "-f", "%e %U %S %M", binary(), "quantize", source, out, "--quiet")
    wall, user, system, kibibytes = map(float, timed.split())
    return [f"{wall:.1f}", f"{user + system:.1f}", f"{kibibytes / 1024:.0f}"]


if __name__ == "__main__":
    rows = [[name, *measure(*case)] for name, case in CASES.items()]
    print_table(["Source", "Seconds", "CPU seconds", "Peak MiB"], rows)
