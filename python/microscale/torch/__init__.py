"""Calibrating any PyTorch model (GPTQ-style), and running one from quantized weights."""

from ._calibration import calibrate
from ._loading import load
from ._packing import PackedLinear, pack, tensors_of

__all__ = ["PackedLinear", "calibrate", "load", "pack", "tensors_of"]
