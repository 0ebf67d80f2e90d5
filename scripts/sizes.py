"""Scores our GGUFs beside llama.cpp's own mixes at their sizes, and draws docs/sizes.svg. Then
scores the default MLX folder beside mlx-lm's. It needs llama.cpp on PATH.

Usage: scripts/run sizes CALIBRATION_TEXT TEST_TEXT FOLDER [MODEL [MIX ...]]
FOLDER keeps the files and their scores, and a later run makes only those that it lacks.
"""

import re
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from tools import download, kept, microscale, print_table, run

MODEL = "ibm-granite/granite-4.0-350m"
MIXES = ["Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M"]
MATRIX_CHUNKS, SCORED_CHUNKS = 24, 8
THEIRS = "llama.cpp, with an importance matrix"


class Study:
    def __init__(self, model: str, text: str, test_text: str, folder: Path) -> None:
        self.model, self.folder = model, folder
        self.dense, self.matrix = folder / "dense.gguf", folder / "imatrix.gguf"
        logits = folder / "logits"
        self.scoring = ["-c", 512, "--chunks", SCORED_CHUNKS, "--kl-divergence-base", logits]
        if not self.dense.exists():
            microscale("dequantize", model, self.dense)
        if not logits.exists():
            run("llama-perplexity", "-m", self.dense, "-f", test_text, *self.scoring)
        if not self.matrix.exists():
            options = ["-f", text, "-c", 512, "--chunks", MATRIX_CHUNKS]
            run("llama-imatrix", "-m", self.dense, *options, "-o", self.matrix)

    def score(self, file: Path) -> tuple[float, float]:
        """A file's megabytes and KL divergence."""

        def divergence() -> float:
            printed = run("llama-perplexity", "-m", file, "--kl-divergence", *self.scoring)
            return float(re.findall(r"Mean +KLD: +(\S+)", printed)[0])

        return file.stat().st_size / 1e6, kept(file.with_suffix(".json"), divergence)

    def theirs(self, name: str, mix: str, *options: object) -> Path:
        file = self.folder / f"{name}.gguf"
        if not file.exists():
            run("llama-quantize", *options, self.dense, file, mix)
        return file

    def ours(self, name: str, *options: object) -> Path:
        file = self.folder / f"{name}.gguf"
        if not file.exists():
            microscale("quantize", self.model, file, *options)
        return file

    def bits_within(self, file: Path) -> str:
        """The most bits a weight at which a file of ours is no larger."""
        report = microscale("quantize", self.model, self.folder / "none.gguf", "--dry-run")
        stored = sum(tensor["bytes"] for tensor in report["tensors"])
        room = file.stat().st_size - (report["total_bytes"] - stored)
        return f"{report['bits_per_weight'] * room / stored - 0.001:.3f}".rstrip("0")

    def each_size(self, name: str, sizes: list[str], *options: object) -> list[Path]:
        files = [self.folder / f"{name}-{bits}.gguf" for bits in sizes]
        if not files[-1].exists():
            self.ours(name + "-{bits}", "--resume", "--bits", ",".join(sizes), *options)
        return files


def draw(series: dict[str, list[tuple[float, float]]], mixes: list[str]) -> None:
    figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
    for name, points in series.items():
        axes.plot(*zip(*points, strict=True), "o-" if len(points) > 1 else "s", label=name)
    for mix, point in zip(mixes, series[THEIRS], strict=True):
        axes.annotate(mix, point, (5, 5), textcoords="offset points")
    axes.set(xlabel="File size, MB", ylabel="KL divergence from the original", yscale="log")
    ticks = [0.005, 0.01, 0.02, 0.05, 0.1, 0.2]
    axes.set_yticks(ticks, map(str, ticks))
    axes.set_title(f"{MODEL.split('/')[1]} in llama.cpp")
    axes.legend(fontsize="small")
    plt.rcParams["svg.fonttype"] = "none"
    figure.savefig("docs/sizes.svg", metadata={"Date": None})


def beside_mlx_lm(model: str, test_text: str, folder: Path) -> None:
    theirs, ours = folder / "mlx_lm.convert", folder / "mlx"
    if not theirs.exists():
        run("mlx_lm.convert", "--hf-path", download(model), "--mlx-path", theirs, "-q")
    microscale("quantize", model, ours, "--layout", "mlx", "--force")
    scores = microscale("eval", model, theirs, ours, "--text", test_text)["candidates"]
    rows = [[row["candidate"], f"{row['bytes'] / 1e6:.1f}", f"{row['kl']:.3f}"] for row in scores]
    print_table(["MLX folder", "MB", "KL"], rows)


def main(text: str, test_text: str, folder: str, model: str = MODEL, *named: str) -> None:
    Path(folder).mkdir(exist_ok=True)
    study, mixes = Study(model, text, test_text, Path(folder)), list(named) or MIXES
    theirs = [study.theirs(mix, mix, "--imatrix", study.matrix) for mix in mixes]
    sizes = [study.bits_within(file) for file in theirs]
    files = {
        "llama.cpp's Q4_K_M, without a matrix": [study.theirs("plain", "Q4_K_M")],
        THEIRS: theirs,
        "microscale, no flags": [study.ours("default")],
        "--bits": study.each_size("rounded", sizes),
        "--bits --imatrix": study.each_size("imatrix", sizes, "--imatrix", study.matrix),
        "--bits --calibrate": study.each_size("calibrated", sizes, "--calibrate", text),
    }
    series = {name: [study.score(file) for file in each] for name, each in files.items()}
    rows = [[name, f"{size:.2f}", f"{kl:.4f}"] for name in series for size, kl in series[name]]
    print_table(["Method", "MB", "KL"], rows)
    if model == MODEL:
        draw(series, mixes)
        beside_mlx_lm(model, test_text, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
