"""PyTorch models: training through rounding, calibrating, and running from packed weights."""

from ._calibration import calibrate
from ._exporting import save
from ._loading import load
from ._packed import PackedLinear
from ._packing import pack, tensors_of, unpack
from ._training import prepare

__all__ = ["PackedLinear", "calibrate", "load", "pack", "prepare", "save", "tensors_of", "unpack"]
