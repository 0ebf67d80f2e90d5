from pathlib import Path

from . import layouts, models, numbers

root = Path("fixtures")
numbers.write(root / "numbers")
models.write(root)
layouts.write(root)
