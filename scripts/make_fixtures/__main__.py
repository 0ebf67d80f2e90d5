from pathlib import Path

from . import fine_tunes, layouts, models, numbers, scores

root = Path("fixtures")
numbers.write(root / "numbers")
models.write(root)
layouts.write(root)
scores.write(root)
fine_tunes.write(root)
