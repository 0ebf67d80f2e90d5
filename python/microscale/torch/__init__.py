"""Running a PyTorch model from packed weights."""

from ._loading import load
from ._packing import PackedLinear, pack

__all__ = ["PackedLinear", "load", "pack"]
