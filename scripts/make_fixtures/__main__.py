"""Usage: scripts/run make_fixtures [NAME...], such as a model type. Without a name, all."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from . import fine_tunes, frozen, ggml_types, layouts, models, numbers, scores, trained

# Later ones build on earlier ones.
WRITERS: dict[str, Callable[[Path], None]] = {
    "numbers": lambda root: numbers.write(root / "numbers"),
    **{name: partial(models.write_model, name) for name in models.OPTIONS},
    "text": models.write_text,
    **layouts.WRITERS,
    "scores": scores.write,
    "fine-tunes": fine_tunes.write,
    "trained": trained.write,
    "ggml-types": ggml_types.write,
    "frozen": frozen.write,
}

if unknown := set(sys.argv[1:]) - set(WRITERS):
    sys.exit(f"unknown fixtures {sorted(unknown)}; there are {list(WRITERS)}")
for name in sys.argv[1:] or WRITERS:
    torch.manual_seed(0)
    WRITERS[name](Path("fixtures"))
