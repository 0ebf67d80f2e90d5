"""Scores formats by methods on dense models and a mixture, and draws docs/accuracy.svg.

Usage: scripts/run accuracy TEXTS FOLDER
TEXTS is one of the sets that `texts` writes. FOLDER keeps the checkpoints and their scores, and a
later run makes only those that it lacks.
"""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt

from texts import SCORED
from tools import cpu_seconds, kept, microscale, print_table, run

SMALL = "HuggingFaceTB/SmolLM2-135M"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
METHODS = ROUNDING, GPTQ, AUTOROUND, LOW, SAMPLED, CALIBRATED, HIGH = [
    "rounding",
    "llm-compressor",
    "AutoRound",
    "--effort low",
    "--self-calibrate",
    "--calibrate",
    "--effort high",
]
#: For each method, its KL divergence on each text, and its CPU seconds.
Results = dict[str, tuple[list[float], float]]


@dataclass(frozen=True)
class Case:
    model: str
    format: str
    methods: list[str]
    rounds_activations: bool = False

    def label(self) -> str:
        activations = ", activations too" if self.rounds_activations else ""
        return f"{self.model.split('/')[1]}, {self.format}{activations}"


CASES = [
    Case(SMALL, "mxfp4", METHODS),
    Case(SMALL, "nvfp4", [ROUNDING, GPTQ, LOW, CALIBRATED]),
    Case(SMALL, "nvfp4", [GPTQ, CALIBRATED, HIGH], rounds_activations=True),
    *(Case(SMALL, format, [ROUNDING]) for format in ["mxfp6-e2m3", "mxfp8-e4m3", "mxint8"]),
    Case(MIXTURE, "mxfp4", [ROUNDING, GPTQ, CALIBRATED]),
    Case(LARGE, "mxfp4", [ROUNDING, GPTQ, CALIBRATED]),
]


def quantize(case: Case, method: str, text: Path, out: Path) -> float:
    """Gives the CPU seconds that it takes."""
    before = cpu_seconds()
    if method == GPTQ:
        scheme = case.format.upper() + ("" if case.rounds_activations else "A16")
        run("uv", "run", "scripts/llm_compressor.py", case.model, out, scheme, text)
    elif method == AUTOROUND:
        run("uv", "run", "scripts/autoround.py", case.model, out, text)
    else:
        options = {
            ROUNDING: [],
            LOW: [CALIBRATED, str(text), *LOW.split()],
            SAMPLED: [SAMPLED],
            CALIBRATED: [CALIBRATED, str(text)],
            HIGH: [CALIBRATED, str(text), *HIGH.split()],
        }[method]
        if case.rounds_activations:
            options.append("--dynamic-activations")
        microscale("quantize", case.model, out, "--force", "--format", case.format, *options)
    return cpu_seconds() - before


def divergences(model: str, candidates: list[Path], text: Path) -> list[float]:
    scores = microscale("eval", model, *candidates, "--text", text)
    return [score["kl"] for score in scores.get("candidates", [scores])]


def measure(case: Case, texts: Path, folder: Path) -> Results:
    folder /= case.label()
    folder.mkdir(parents=True, exist_ok=True)
    outs = [folder / method for method in case.methods]
    seconds = [
        kept(
            out.with_suffix(".json"),
            partial(quantize, case, out.name, texts / "calibration.txt", out),
        )
        for out in outs
    ]
    by_text = [
        kept(folder / f"{kind}.json", partial(divergences, case.model, outs, texts / file))
        for kind, file in SCORED.items()
    ]
    return {
        method: ([each[index] for each in by_text], seconds[index])
        for index, method in enumerate(case.methods)
    }


def draw(results: dict[str, Results]) -> None:
    """The cases in which methods compete, as bars."""
    shown = {label: each for label, each in results.items() if len(each) > 1}
    figure, panels = plt.subplots(1, len(SCORED), figsize=(9, 7), sharey=True, layout="constrained")
    for text, (axes, kind) in enumerate(zip(panels, SCORED, strict=True)):
        for method in METHODS:
            bars = {
                place + (list(each).index(method) - (len(each) - 1) / 2) / 8: each[method][0][text]
                for place, each in enumerate(shown.values())
                if method in each
            }
            axes.barh(list(bars), list(bars.values()), height=1 / 8, label=method)
        axes.set(title=kind, xlabel="KL divergence")
    panels[0].set_yticks(range(len(shown)), [label.replace(", ", "\n", 1) for label in shown])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    plt.rcParams["svg.fonttype"] = "none"
    figure.savefig("docs/accuracy.svg", metadata={"Date": None})


def main(texts: str, folder: str) -> None:
    results = {case.label(): measure(case, Path(texts), Path(folder)) for case in CASES}
    rows = [
        ["" if index else label, method, *(f"{kl:.3f}" for kl in losses), f"{seconds:.0f}"]
        for label, each in results.items()
        for index, (method, (losses, seconds)) in enumerate(each.items())
    ]
    print_table(["Model and format", "Method", *SCORED, "CPU seconds"], rows)
    draw(results)


if __name__ == "__main__":
    main(*sys.argv[1:])
