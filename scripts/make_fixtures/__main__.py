from pathlib import Path

from . import layouts, models, numbers, scores

root = Path("fixtures")
numbers.write(root / "numbers")
models.write(root)
layouts.write(root)
scores.write(root)
