"""Times other libraries and tools beside microscale, and draws the charts of docs/performance.md.

Usage: scripts/run peers [PART...], where the parts are products, tokens, candle, tensors and
checkpoints. It compiles llama.cpp on first use. With MICROSCALE_SIMD=avx2, both sides keep to AVX2.
"""

import json
import os
import re
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import mlx.core as mx
import numpy as np
import torch
from torchao.prototype.mx_formats.mx_tensor import to_mx
from transformers import AutoModelForCausalLM, AutoTokenizer

from ggml import Ggml, build
from tools import binary, download, microscale, print_table, run

SIDE = 8192
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
Timings = dict[str, dict[str, float]]
#: Runs a command, and prints its peak KiB. A child of this process would inherit torch's.
PEAK = [
    sys.executable,
    "-c",
    "import os, sys; os.dup2(1, 2); "
    "print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2][2])",
]
CANDLE_CRATE = """
bin = [
    { name = "generate", path = "ROOT/integrations/candle/examples/generate.rs" },
    { name = "q4_0", path = "ROOT/scripts/candle_q4_0.rs" },
]
package = { name = "outside", edition = "2024" }

[dependencies]
anyhow = "1"
candle-core = "0.11"
candle-nn = "0.11"
candle-transformers = "0.11"
clap = { version = "4", features = ["derive"] }
microscale-candle = { path = "ROOT/integrations/candle" }
serde = { version = "1", features = ["derive"] }
serde_json = "1"
tokenizers = { version = "0.23", default-features = false, features = ["fancy-regex"] }
"""


def best(work: Callable[[], object], rounds: int = 2) -> float:
    """The shortest time, in milliseconds."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - start))
    return min(times)


def own_timings(*words: str) -> Timings:
    """The rows of `cargo bench` that have a peer, and those of the peers that are crates."""
    timings: Timings = {}
    printed = run("cargo", "bench", "--bench", "ratios", "--", "--peers", *words)
    for name, peer, time_ms in re.findall(
        r"^(.+?)(?: \((\w+)\))? +[\d.]+ x .* ([\d.]+) ms$", printed, re.M
    ):
        timings.setdefault(name, {})[peer or "microscale"] = float(time_ms)
    return timings


def weights(rows: int, columns: int) -> torch.Tensor:
    """The values of benches/ratios."""
    multiplier = np.full(rows * columns, 6_364_136_223_846_793_005, np.uint64)
    states = np.cumsum(np.cumprod(multiplier), dtype=np.uint64) + np.uint64(1)
    sums = states.view(np.int16).reshape(-1, 4)[:, 1:].sum(1, dtype=np.float32)
    return torch.tensor(sums / np.float32(1e6)).view(rows, columns)


def save(figure: Any, name: str) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure.savefig(f"docs/{name}.svg", metadata={"Date": None})


def products(_: Path) -> None:
    """Each batch size in turn for both sides, on the matrices of benches/ratios."""
    ggml, dense = Ggml(), weights(SIDE, 4096)
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    batches, lines = [1, 2, 4, 8, 16, 64, 256], []
    for name in ["mxfp4", "nvfp4"]:
        packed = ggml.quantize(dense, name)
        times: dict[str, list[float]] = {"microscale": [], "ggml": []}
        for batch in batches:
            copies, row = min(16, 256 // batch), f"product {name} by mxint8, {batch} rows"
            times["microscale"].append(own_timings(row)[row]["microscale"] / copies)
            product = ggml.product(packed.repeat(copies), name, dense[:batch])
            times["ggml"].append(best(product, 5) / copies)
        for side, entry in times.items():
            axes.loglog(
                batches, entry, "o-" if side == "microscale" else "o:", label=f"{side}, {name}"
            )
            rates = (
                batch * dense.numel() / ms / 1e6 for batch, ms in zip(batches, entry, strict=True)
            )
            lines.append([f"{side}, {name}", *(f"{rate:.0f}" for rate in rates)])
        ratios = np.divide(times["microscale"], times["ggml"])
        lines.append(["Ratio of times", *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(["Rows of activations", *map(str, batches)], lines)
    axes.set_xticks(batches, map(str, batches), minor=False)
    axes.set(xlabel="Rows of activations", ylabel=f"Milliseconds for {SIDE} x 4096 weights")
    axes.legend()
    save(figure, "products")


def tokens(work: Path) -> None:
    """Greedy decoding of the same MXFP4 codes, the embedding's included."""
    source, embedding = download(MODEL), ["--set", "*embed_tokens*=mxfp4"]
    microscale("quantize", source, work / "packed", "--layout", "native", *embedding)
    microscale("convert", work / "packed", work / "packed.gguf")
    run("cargo", "build", "--release", "--example", "decode_llama")
    own = ["target/release/examples/decode_llama", work / "packed", 128]
    peer = [build("llama-bench") / "llama-bench", "-m", work / "packed.gguf", "-p", 0, "-n", 128]
    lines = []
    for threads in [1, 2]:
        rates = []
        for _ in range(9):
            report = run(*peer, "-t", threads, "-r", 1, "-o", "jsonl").splitlines()[0]
            rates.append((generation(threads, *own)[0], json.loads(report)["avg_ts"]))
        ratio = np.median([ours / theirs for ours, theirs in rates])
        lines.append(
            [str(threads), *(f"{rate:.0f}" for rate in np.median(rates, 0)), f"{ratio:.2f}"]
        )
    print_table(["Threads", "decode_llama", "llama-bench", "Ratio"], lines)


def generation(threads: int, *command: object) -> tuple[float, int, str]:
    """The tokens a second that a program prints last, its peak MiB, and the line before."""
    printed = run("env", f"RAYON_NUM_THREADS={threads}", *PEAK, *command)
    *before, rate, peak = printed.splitlines()
    return float(rate.split()[0]), int(peak) >> 10, "".join(before[-1:])


def candle(work: Path) -> None:
    """The example of integrations/candle and candle's own Q4_0, from a crate of their own."""
    source, prompt = download(MODEL), "Once upon a time"
    microscale("quantize", source, work / "packed", "--layout", "mlx", "--format", "mxfp4")
    microscale("dequantize", work / "packed", work / "dense", "--to-transformers")
    microscale("convert", source, work / "dense.gguf")
    quantize = build("llama-quantize") / "llama-quantize"
    run(quantize, "--pure", work / "dense.gguf", work / "q4_0.gguf", "q4_0")
    (work / "Cargo.toml").write_text(CANDLE_CRATE.replace("ROOT", Path.cwd().as_posix()))
    cpu = "x86-64-v3" if os.environ.get("MICROSCALE_SIMD") == "avx2" else "native"
    options = ["--manifest-path", work / "Cargo.toml", "--target-dir", "target/candle"]
    run("env", f"RUSTFLAGS=-C target-cpu={cpu}", "cargo", "build", "--release", *options)

    own = ["target/candle/release/generate", work / "packed", prompt]
    ids = AutoTokenizer.from_pretrained(source)(prompt, return_tensors="pt").input_ids
    model: Any = AutoModelForCausalLM.from_pretrained(work / "dense", dtype=torch.float32)
    expected = model.generate(ids, max_new_tokens=128, do_sample=False)[0, ids.shape[1] :]
    assert json.loads(generation(2, *own)[2]) == expected.tolist(), "the tokens differ"
    commands = {
        "`generate`": own,
        "`generate --mxint8`": [*own, "--mxint8"],
        "candle's Q4_0": ["target/candle/release/q4_0", work / "q4_0.gguf"],
    }
    rounds = [
        [[generation(threads, *command)[:2] for threads in [1, 2]] for command in commands.values()]
        for _ in range(5)
    ]
    lines = [
        [name, f"{one[0]:.0f}, {two[0]:.0f}", f"{two[1]:.0f}"]
        for name, (one, two) in zip(commands, np.median(rounds, 0), strict=True)
    ]
    print_table(["", "Tokens a second, on one and on two threads", "Peak MiB"], lines)


def time_ggml(dense: torch.Tensor, timings: Timings) -> None:
    ggml, decoded = Ggml(), dense.clone()
    packed = ggml.quantize(dense, "mxfp4")
    quantize = partial(ggml.call, "quantize_row_mxfp4_ref", dense, packed, dense.numel())
    timings["quantize f32 to mxfp4"]["ggml"] = best(quantize)
    dequantize = partial(ggml.call, "dequantize_row_mxfp4", packed, decoded, dense.numel())
    timings["dequantize mxfp4 to f32"]["ggml"] = best(dequantize, 9)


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


def checkpoints(work: Path) -> None:
    source, out = download(MODEL), work / "out"
    microscale("convert", source, work / "dense.gguf")
    commands: dict[str, list[object]] = {
        "cp and sync": ["sh", "-c", 'cp -rL --reflink=never "$0" "$1" && sync', source, out],
        **{
            f"microscale, {kind}": [binary(), "quantize", source, out, f"--format={kind}"]
            for kind in ["nvfp4", "mxfp4", "fp8"]
        },
        "llama-quantize, from GGUF": [
            "llama-quantize",
            "--pure",
            work / "dense.gguf",
            out,
            "MXFP4_MOE",
            2,
        ],
        "llm-compressor": ["uv", "run", "scripts/llm_compressor.py", source, out, "MXFP4A16"],
    }
    run("uv", "sync", "--script", "scripts/llm_compressor.py")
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


def tensors(_: Path) -> None:
    timings, dense = own_timings("to"), weights(SIDE, SIDE)
    time_ggml(dense, timings)
    time_frameworks(dense, timings)
    rows = [
        (path, peer, ms, entry["microscale"])
        for path, entry in timings.items()
        for peer, ms in entry.items()
        if peer != "microscale"
    ]
    cells = [
        [path, f"{our_ms:.1f}", peer, f"{ms:.1f}", f"{ms / our_ms:.1f}"]
        for path, peer, ms, our_ms in rows
    ]
    print_table(["Path", "microscale, ms", "Peer", "Peer, ms", "Ratio"], cells)
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    bars = axes.barh(
        [f"{path}: {peer}" for path, peer, _, _ in rows],
        [ms / entry for _, _, ms, entry in rows],
        log=True,
    )
    axes.bar_label(bars, fmt=" %.1f")
    axes.axvline(1, color="black")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.set_xlabel("The peer's time over microscale's, one thread")
    save(figure, "performance")


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in [products, tokens, candle, tensors, checkpoints]}
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
