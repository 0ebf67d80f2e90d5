"""The table of families in the docs, which says what must run and so what may be refused."""

import collections
from collections.abc import Iterator
from pathlib import Path

from sweep.cells import Cell, Outcome

PAGE = Path("docs/families.md")
START = "| Model types |"
ENGINES = ["transformers", "vLLM", "SGLang", "mlx-lm", "llama.cpp"]
ENGINES_OF_LAYOUT = {"compressed-tensors": ENGINES[:3], "mlx": ["mlx-lm"], "gguf": ["llama.cpp"]}
# Variants with a setting that the layout's engine would compute otherwise.
REFUSED_VARIANTS = {("mistral:window", "gguf"), ("qwen3:yarn", "mlx"), ("qwen3_moe:fused", "mlx")}
# Its linear attention has a cache of another kind.
REFUSED_VARIANTS |= {("minimax", "cache")}
# Why a selection may be refused where the default is not.
SELECTION_REFUSALS = ["matches no tensor", "matches nothing that can be quantized"]
SELECTION_REFUSALS += ["has no attention", "no causal language model"]


def verdict(outcome: Outcome) -> str:
    if outcome.faults:
        return "wrong"
    if outcome.refusal:
        return "refused"
    return "right" if outcome.engines else "no engine"


def formats_in(engine: str, outcomes: list[Outcome]) -> str:
    named = [o for o in outcomes if o.cell.selection == "default" and engine in o.engines]
    formats = " ".join(sorted({outcome.cell.format for outcome in named}))
    return formats + " †" * any(
        outcome.engines[engine] for outcome in named if engine == ENGINES[0]
    )


def documented(family: str) -> dict[str, str]:
    """The family's cell for each engine; empty if it has no row."""
    for line in PAGE.read_text().partition(START)[2].splitlines()[2:]:
        names, *cells = (cell.strip() for cell in line.strip("|").split("|"))
        if family in names.split(", "):
            return dict(zip(ENGINES, cells, strict=True))
    return {}


def departures(name: str, outcomes: list[Outcome]) -> Iterator[str]:
    """Where a model is refused or runs otherwise than the table says."""
    family, _, variant = name.partition(":")
    row = documented(family)
    for engine, expected in row.items():
        if not variant and (found := formats_in(engine, outcomes)) != expected:
            yield f"{engine} runs [{found}], and the table has [{expected}]"
    for outcome in outcomes:
        cell, refusal = outcome.cell, outcome.refusal
        engines = ENGINES_OF_LAYOUT.get(cell.layout, [])
        is_promised = any(cell.format in row.get(engine, "").split() for engine in engines)
        if refusal and is_promised and not may_be_refused(name, cell, refusal):
            yield f"{cell} is refused: {refusal.strip()}"


def may_be_refused(name: str, cell: Cell, refusal: str) -> bool:
    is_empty_selection = any(reason in refusal for reason in SELECTION_REFUSALS)
    is_known = (name, cell.layout) in REFUSED_VARIANTS or (name, cell.selection) in REFUSED_VARIANTS
    return is_known or is_empty_selection


def rewrite(results: dict[str, list[Outcome]]) -> None:
    """Families that run alike share a row. The table is the last thing on its page."""
    rows = collections.defaultdict(list)
    for name, outcomes in results.items():
        if ":" not in name:
            rows[tuple(formats_in(engine, outcomes) for engine in ENGINES)].append(name)
    lines = [f"{START} {' | '.join(ENGINES)} |", "|---" * (1 + len(ENGINES)) + "|"]
    for cells in sorted(rows, key=lambda cells: [(not cell, -len(cell)) for cell in cells[::-1]]):
        lines.append(f"| {', '.join(rows[cells])} | {' | '.join(cells)} |")
    PAGE.write_text(PAGE.read_text().partition(START)[0] + "\n".join(lines) + "\n")
