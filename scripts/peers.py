"""Times other libraries and tools beside microscale, and draws docs/performance.svg.

Usage: scripts/run peers --ggml DIR --llm-compressor PYTHON, with llama-quantize on PATH. DIR holds
ggml's shared libraries, compiled for this processor. PYTHON has llmcompressor installed.
"""

import argparse
import ctypes
import os
import re
import resource
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import mlx.core as mx
import numpy as np
import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx

from tools import binary, download, microscale, print_table, run

SIDE = 8192
ONESHOT = """
import sys, llmcompressor, transformers
from llmcompressor.modifiers.quantization import QuantizationModifier
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
recipe = QuantizationModifier(targets="Linear", scheme="MXFP4A16", ignore=["lm_head"])
llmcompressor.oneshot(model=model, recipe=recipe)
model.save_pretrained(sys.argv[2], save_compressed=True)
"""
Timings = dict[str, dict[str, float]]


def best(work: Callable[[], object], rounds: int = 2) -> float:
    """The shortest time, in milliseconds."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - start))
    return min(times)


def own_timings() -> Timings:
    """The rows of `cargo bench` that have a peer, and those of the peers that are crates."""
    timings: Timings = {}
    printed = run("cargo", "bench", "--no-default-features", "--bench", "ratios", "--", "--peers")
    for name, peer, time_ms in re.findall(
        r"^(.+?)(?: \((\w+)\))? +[\d.]+ x .* ([\d.]+) ms$", printed, re.M
    ):
        timings.setdefault(name, {})[peer or "microscale"] = float(time_ms)
    return timings


def weights(rows: int, columns: int) -> torch.Tensor:
    """The values of benches/ratios.rs."""
    multiplier = np.full(rows * columns, 6_364_136_223_846_793_005, np.uint64)
    states = np.cumsum(np.cumprod(multiplier), dtype=np.uint64) + np.uint64(1)
    sums = states.view(np.int16).reshape(-1, 4)[:, 1:].sum(1, dtype=np.float32)
    return torch.tensor(sums / np.float32(1e6)).view(rows, columns)


def address(array: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.data_ptr())


def time_ggml(folder: Path, dense: torch.Tensor, timings: Timings) -> None:
    base = ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
    cpu = ctypes.CDLL(str(folder / "libggml-cpu.so"))
    cpu.ggml_cpu_init()
    count, decoded = ctypes.c_int64(dense.numel()), dense.clone()
    packed = torch.zeros(dense.numel() // 32 * 17, dtype=torch.uint8)
    quantize = partial(base.quantize_row_mxfp4_ref, address(dense), address(packed), count)
    timings["quantize f32 to mxfp4"]["ggml"] = best(quantize)
    dequantize = partial(base.dequantize_row_mxfp4, address(packed), address(decoded), count)
    timings["dequantize mxfp4 to f32"]["ggml"] = best(dequantize, 9)

    # One dot product for each 16 rows keeps Python out of the time, and its operand in cache.
    matrix, length = packed.repeat(2).view(-1, 16 * 4096 // 32 * 17), 16 * 4096
    x, y = torch.zeros(length // 32 * 34, dtype=torch.uint8), torch.zeros(1)
    cpu.quantize_row_q8_0(address(dense), address(x), ctypes.c_int64(length))
    zero, rows = ctypes.c_size_t(0), [address(row) for row in matrix]
    before, after = (length, address(y), zero), (zero, address(x), zero, 1)
    timings["matvec mxfp4 by mxint8"]["ggml"] = best(
        lambda: [cpu.ggml_vec_dot_mxfp4_q8_0(*before, row, *after) for row in rows], 9
    )


def time_frameworks(dense: torch.Tensor, timings: Timings) -> None:
    brain, compiled = dense.bfloat16(), torch.compile(to_mx)
    for name, element in [("mxfp4", torch.float4_e2m1fn_x2), ("mxfp8-e4m3", torch.float8_e4m3fn)]:
        row = timings[f"quantize bf16 to {name}"]
        row["torchao"] = best(partial(to_mx, brain, element, 32))
        row["torchao compiled"] = best(partial(compiled, brain, element, 32))
    array = mx.array(dense.numpy()).astype(mx.bfloat16)
    mx.eval(array)
    timings["quantize bf16 to mxfp4"]["MLX"] = best(
        lambda: mx.eval(mx.quantize(array, mode="mxfp4")), 1
    )


def time_checkpoints(llm_compressor: str, work: Path) -> None:
    source, out = download("HuggingFaceTB/SmolLM2-360M-Instruct"), work / "out"
    microscale("convert", source, work / "dense.gguf")
    commands: dict[str, list[object]] = {
        "cp and sync": ["sh", "-c", 'cp -rL --reflink=never "$0" "$1" && sync', source, out],
        "microscale": [binary(), "quantize", source, out],
        "llama-quantize, from GGUF": [
            "llama-quantize",
            "--pure",
            work / "dense.gguf",
            out,
            "MXFP4_MOE",
            2,
        ],
        "llm-compressor": [llm_compressor, "-c", ONESHOT, source, out],
    }
    rows = []
    for name, command in commands.items():
        times = []
        for _ in range(1 if name.startswith("ll") else 5):
            os.sync()
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            wall = best(partial(run, *command), 1) / 1e3
            times.append((wall, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before))
            shutil.rmtree(out) if out.is_dir() else out.unlink()
        rows.append([name, *(f"{seconds:.2f}" for seconds in np.median(times, axis=0))])
    print_table(["Tool", "Seconds", "CPU seconds"], rows)


def report(timings: Timings) -> None:
    rows = [
        (path, peer, ms, own["microscale"])
        for path, own in timings.items()
        for peer, ms in own.items()
        if peer != "microscale"
    ]
    cells = [
        [path, f"{own:.1f}", peer, f"{ms:.1f}", f"{ms / own:.1f}"] for path, peer, ms, own in rows
    ]
    print_table(["Path", "microscale, ms", "Peer", "Peer, ms", "Ratio"], cells)
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    bars = axes.barh(
        [f"{path}: {peer}" for path, peer, _, _ in rows],
        [ms / own for _, _, ms, own in rows],
        log=True,
    )
    axes.bar_label(bars, fmt=" %.1f")
    axes.axvline(1, color="black")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.set_xlabel("The peer's time over microscale's, one thread")
    plt.rcParams["svg.fonttype"] = "none"
    figure.savefig("docs/performance.svg", metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ggml", type=Path, required=True)
    parser.add_argument("--llm-compressor", required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    measured, values = own_timings(), weights(SIDE, SIDE)
    time_ggml(arguments.ggml, values, measured)
    time_frameworks(values, measured)
    report(measured)
    with tempfile.TemporaryDirectory() as scratch:
        time_checkpoints(arguments.llm_compressor, Path(scratch))
