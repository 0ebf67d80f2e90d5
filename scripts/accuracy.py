"""Scores formats and methods on a dense model and a mixture, and draws docs/accuracy.svg.

Usage: scripts/run accuracy CALIBRATION_TEXT TEST_TEXT
"""

import resource
import sys
import tempfile
from typing import Any

import matplotlib.pyplot as plt

from tools import microscale, print_table

FORMATS = ["mxfp4", "nvfp4", "mxfp6-e2m3", "mxfp8-e4m3", "mxint8"]
RUNS = {
    "HuggingFaceTB/SmolLM2-135M": {
        "calibrate": FORMATS[:2],
        "self-calibrate": FORMATS[:1],
        "rounding": FORMATS,
    },
    "ibm-granite/granite-3.1-1b-a400m-instruct": {
        "calibrate": FORMATS[:1],
        "rounding": FORMATS[:2],
    },
}


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(source: str, name: str, options: list[str], text: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        before = cpu_seconds()
        microscale("quantize", source, out, "--format", name, *options)
        costs = {
            "cpu": cpu_seconds() - before,
            "bits": microscale("formats", name)["bits_per_weight"],
        }
        return costs | microscale("eval", source, out, "--text", text)


def main(calibration_text: str, test_text: str) -> None:
    options = {
        "calibrate": ["--calibrate", calibration_text],
        "self-calibrate": ["--self-calibrate"],
    }
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    rows = []
    for (source, methods), color in zip(RUNS.items(), ["tab:blue", "tab:orange"], strict=True):
        model = source.split("/")[1]
        for method, names in methods.items():
            runs = [measure(source, name, options.get(method, []), test_text) for name in names]
            print(model, method, runs, file=sys.stderr)
            marker = {"rounding": "o", "calibrate": "*", "self-calibrate": "^"}[method]
            bits, divergences = ([run[key] for run in runs] for key in ("bits", "kl"))
            axes.semilogy(bits, divergences, marker, color=color, label=f"{model}, {method}")
            for name, run in zip(names, runs, strict=True):
                if method == "rounding" and color == "tab:blue":
                    axes.annotate(
                        name, (run["bits"], run["kl"]), (6, 2), textcoords="offset points"
                    )
                figures = "{bits} {kl:.4f} {ppl:.2f} {top1:.1%} {cpu:.0f}".format(**run)
                rows.append([model, name, method, *figures.split()])
    print_table(["Model", "Format", "Method", "Bits", "KL", "Perplexity", "Top-1", "CPU s"], rows)
    axes.set(
        xlabel="Bits per quantized weight", ylabel="KL divergence from the original", xlim=(4, 9.2)
    )
    axes.legend(loc="lower left")
    plt.rcParams["svg.fonttype"] = "none"
    figure.savefig("docs/accuracy.svg", metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
