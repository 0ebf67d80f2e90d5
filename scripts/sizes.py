"""Scores GGUFs of several sizes beside llama.cpp's own mixes, and draws docs/sizes.svg.
Then scores uncalibrated mixes beside single formats.

Usage: scripts/run sizes CALIBRATION_TEXT TEST_TEXT FOLDER
FOLDER keeps the files and their scores, and a later run makes only those that it lacks.
"""

import json
import re
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt

import ggml
from tools import cpu_seconds, microscale, print_table, run

MODEL = "HuggingFaceTB/SmolLM2-135M"
ROUNDED_MEGABYTES = [82, 91.7, 98, 105.4, 112]
CALIBRATED_MEGABYTES = [91.7, 98, 105.4]
MIXES = ["Q2_K", "IQ4_NL", "Q4_K_S", "Q4_K_M", "Q5_K_M"]
# As many tokens as our calibration takes, and the chunks that are scored.
CALIBRATED_CHUNKS, SCORED_CHUNKS = 30, 16
# The sizes of the mixes that stand beside single formats.
FOLDER_MEGABYTES = {
    MODEL: [120, 130],
    "ibm-granite/granite-3.1-1b-a400m-instruct": [805, 835, 1000],
}


@dataclass(frozen=True)
class Point:
    label: str
    megabytes: float
    kl: float
    cpu_seconds: float


def llama(tool: str, *arguments: object) -> str:
    return run(ggml.build(f"llama-{tool}") / f"llama-{tool}", *arguments)


class Study:
    def __init__(self, text: str, test_text: str, folder: Path) -> None:
        self.text, self.folder = text, folder
        self.dense, self.importance = folder / "dense.gguf", folder / "importance.gguf"
        logits = folder / "logits"
        self.scoring = ["-c", 512, "--chunks", SCORED_CHUNKS, "--kl-divergence-base", logits]
        if not self.dense.exists():
            microscale("dequantize", MODEL, self.dense)
        if not logits.exists():
            llama("perplexity", "-m", self.dense, "-f", test_text, *self.scoring)
        if not self.importance.exists():
            options = ["-f", text, "-c", 512, "--chunks", CALIBRATED_CHUNKS]
            llama("imatrix", "-m", self.dense, *options, "-o", self.importance)

    def point(self, name: str, label: str, write: Callable[[Path], object]) -> Point:
        file, kept = self.folder / f"{name}.gguf", self.folder / f"{name}.json"
        if kept.exists():
            return Point(**json.loads(kept.read_text()))
        before = cpu_seconds()
        write(file)
        spent = cpu_seconds() - before
        printed = llama("perplexity", "-m", file, "--kl-divergence", *self.scoring)
        kl = float(re.findall(r"Mean +KLD: +(\S+)", printed)[0])
        point = Point(label, file.stat().st_size / 1e6, kl, spent)
        kept.write_text(json.dumps(asdict(point)))
        print(name, point, file=sys.stderr)
        return point

    def ours(self, megabytes: float, *options: str) -> Point:
        flags = ["--force", "--target-size", f"{megabytes}MB", *options]
        name = f"{megabytes} {'calibrated' if options else 'rounded'}"
        return self.point(name, "", lambda file: microscale("quantize", MODEL, file, *flags))

    def theirs(self, mix: str) -> Point:
        quantize = partial(llama, "quantize", "--imatrix", self.importance, self.dense)
        return self.point(mix, mix, lambda file: quantize(file, mix))


def draw(series: dict[str, list[Point]]) -> None:
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for name, points in series.items():
        axes.plot(
            [entry.megabytes for entry in points], [entry.kl for entry in points], "o-", label=name
        )
        for entry in points:
            axes.annotate(
                entry.label, (entry.megabytes, entry.kl), (5, 5), textcoords="offset points"
            )
    axes.set(xlabel="File size, MB", ylabel="KL divergence from the original", yscale="log")
    ticks = [0.01, 0.02, 0.05, 0.1, 0.2]
    axes.set_yticks(ticks, map(str, ticks))
    axes.set_title(f"{MODEL.split('/')[1]} in llama.cpp")
    axes.legend()
    plt.rcParams["svg.fonttype"] = "none"
    figure.savefig("docs/sizes.svg", metadata={"Date": None})


def beside_single_formats(test_text: str, out: Path) -> None:
    rows = []
    for model, sizes in FOLDER_MEGABYTES.items():
        choices = [["--format", "mxfp4"], ["--format", "nvfp4"]]
        for flags in choices + [["--target-size", f"{size}MB"] for size in sizes]:
            size = microscale("quantize", model, out, "--force", *flags)["total_bytes"]
            kl = microscale("eval", model, out, "--text", test_text, "--windows", 4)["kl"]
            rows.append([model, " ".join(flags), f"{size / 1e6:.1f}", f"{kl:.3f}"])
    print_table(["Model", "Options", "MB", "KL"], rows)


def main(text: str, test_text: str, folder: str) -> None:
    Path(folder).mkdir(exist_ok=True)
    study = Study(text, test_text, Path(folder))
    series = {
        "llama.cpp, with an importance matrix": [study.theirs(mix) for mix in MIXES],
        "--target-size": [study.ours(size) for size in ROUNDED_MEGABYTES],
        "--target-size --calibrate": [
            study.ours(size, "--calibrate", text) for size in CALIBRATED_MEGABYTES
        ],
    }
    rows = [
        [
            entry.label or name,
            f"{entry.megabytes:.1f}",
            f"{entry.kl:.4f}",
            f"{entry.cpu_seconds:.0f}",
        ]
        for name, points in series.items()
        for entry in points
    ]
    print_table(["Method", "MB", "KL", "CPU seconds"], rows)
    draw(series)
    beside_single_formats(test_text, Path(folder) / "folder")


if __name__ == "__main__":
    main(*sys.argv[1:])
