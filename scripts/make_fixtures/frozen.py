"""The values of the native checkpoints that releases have written, by the decoder in SPEC.md."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file


def write(root: Path) -> None:
    decoder: dict[str, Any] = {}
    exec(re.findall(r"```python\n(.*?)```", Path("SPEC.md").read_text(), re.DOTALL)[0], decoder)
    for name in ["native", "released"]:
        shards = (root / name).rglob("*.safetensors")
        values = {
            tensor: np.ascontiguousarray(array, np.float32)
            for shard in shards
            for tensor, array in decoder["read_native"](shard).items()
        }
        save_file(values, root / "frozen" / f"{name}.safetensors")
