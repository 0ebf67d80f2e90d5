"""Scores formats by methods on a dense model and a mixture, and draws docs/accuracy.svg.

Usage: scripts/run accuracy CALIBRATION_TEXT TEST_TEXT FOLDER
FOLDER keeps the checkpoints and their scores, and a later run makes only those that it lacks.
"""

import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt

from tools import cpu_seconds, microscale, print_table, run

DENSE = "HuggingFaceTB/SmolLM2-135M"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PEER = "llm-compressor"
METHODS = ["rounding", PEER, "--self-calibrate", "--calibrate"]
TEXTS = ["WikiText-2", "Python's documentation"]


@dataclass(frozen=True)
class Row:
    model: str
    format: str
    methods: list[str]
    peer_scheme: str = ""
    rounds_activations: bool = False

    def label(self) -> str:
        return f"{self.format}, activations too" if self.rounds_activations else self.format

    def model_name(self) -> str:
        return self.model.split("/")[1]


@dataclass(frozen=True)
class Result:
    divergences: list[float]
    cpu_seconds: float


ROWS = [
    Row(DENSE, "mxfp4", METHODS, "MXFP4A16"),
    Row(DENSE, "nvfp4", METHODS, "NVFP4A16"),
    Row(DENSE, "nvfp4", METHODS[1:], "NVFP4", rounds_activations=True),
    Row(DENSE, "mxfp6-e2m3", ["rounding"]),
    Row(DENSE, "mxfp8-e4m3", ["rounding"]),
    Row(DENSE, "mxint8", ["rounding"]),
    Row(MIXTURE, "mxfp4", ["rounding", PEER, "--calibrate"], "MXFP4A16"),
    Row(MIXTURE, "nvfp4", ["rounding"]),
    Row(MIXTURE, "mxfp8-e4m3", ["rounding"]),
]


def quantize(row: Row, method: str, text: str, out: Path) -> None:
    if method == PEER:
        run("uv", "run", "scripts/llm_compressor.py", row.model, out, row.peer_scheme, text)
        return
    options = {"rounding": [], "--calibrate": [method, text]}.get(method, [method])
    if row.rounds_activations:
        options.append("--dynamic-activations")
    microscale("quantize", row.model, out, "--force", "--format", row.format, *options)


def measure(row: Row, method: str, text: str, test_texts: list[Path], folder: Path) -> Result:
    out = folder / f"{row.model_name()} {row.label()} {method}"
    kept = out / "result.json"
    if kept.exists():
        return Result(**json.loads(kept.read_text()))
    before = cpu_seconds()
    quantize(row, method, text, out)
    spent = cpu_seconds() - before
    scores = [microscale("eval", row.model, out, "--text", test) for test in test_texts]
    result = Result([score["kl"] for score in scores], spent)
    kept.write_text(json.dumps(asdict(result)))
    print(out.name, result, file=sys.stderr)
    return result


def cell(result: Result | None) -> str:
    return " / ".join(f"{kl:.3f}" for kl in result.divergences) if result else ""


def draw(results: list[dict[str, Result]]) -> None:
    """The rows in which methods compete, as bars."""
    shown = [(row, entry) for row, entry in zip(ROWS, results, strict=True) if len(entry) > 1]
    figure, panels = plt.subplots(1, 2, figsize=(8, 4), sharey=True, layout="constrained")
    for text, axes in enumerate(panels):
        for slot, method in enumerate(METHODS):
            bars = {
                place + (slot - 1.5) / 5: entry[method].divergences[text]
                for place, (_, entry) in enumerate(shown)
                if method in entry
            }
            axes.barh(list(bars), list(bars.values()), height=0.2, label=method)
        axes.set(title=TEXTS[text], xlabel="KL divergence from the original")
    labels = [f"{row.model_name().removesuffix('-instruct')}\n{row.label()}" for row, _ in shown]
    panels[0].set_yticks(range(len(shown)), labels)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    plt.rcParams["svg.fonttype"] = "none"
    figure.savefig("docs/accuracy.svg", metadata={"Date": None})


def main(text: str, test_text: str, folder_name: str) -> None:
    folder = Path(folder_name)
    folder.mkdir(exist_ok=True)
    test_texts = [Path(test_text), folder / "documentation.txt"]
    test_texts[1].write_text("\n".join(topics.values()), "utf-8")
    results = [
        {method: measure(row, method, text, test_texts, folder) for method in row.methods}
        for row in ROWS
    ]
    lines = [
        [row.model_name(), row.label(), *(cell(entry.get(method)) for method in METHODS)]
        for row, entry in zip(ROWS, results, strict=True)
    ]
    print_table(["Model", "Format", *METHODS], lines)
    draw(results)


if __name__ == "__main__":
    main(*sys.argv[1:])
