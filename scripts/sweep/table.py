"""The table of families in the docs."""

import collections
from pathlib import Path

from sweep.cells import Outcome

START = "| Model types |"
ENGINES = ["transformers", "vLLM", "SGLang", "mlx-lm", "llama.cpp"]


def verdict(outcome: Outcome) -> str:
    if outcome.faults:
        return "wrong"
    if outcome.is_refused:
        return "refused"
    return "right" if outcome.engines else "no engine"


def formats_in(engine: str, outcomes: list[Outcome]) -> str:
    named = [o for o in outcomes if o.cell.selection == "default" and engine in o.engines]
    formats = " ".join(sorted({outcome.cell.format for outcome in named}))
    return formats + " †" * any(outcome.engines[engine] for outcome in named)


def rewrite(page: Path, results: dict[str, list[Outcome]]) -> None:
    """Families that run alike share a row. The table is the last thing on its page."""
    rows = collections.defaultdict(list)
    for name, outcomes in results.items():
        if ":" not in name:
            rows[tuple(formats_in(engine, outcomes) for engine in ENGINES)].append(name)
    lines = [f"{START} {' | '.join(ENGINES)} |", "|---" * (1 + len(ENGINES)) + "|"]
    for cells in sorted(rows, key=lambda cells: [(not cell, -len(cell)) for cell in cells[::-1]]):
        lines.append(f"| {', '.join(rows[cells])} | {' | '.join(cells)} |")
    page.write_text(page.read_text().partition(START)[0] + "\n".join(lines) + "\n")
