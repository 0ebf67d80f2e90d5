"""OCP Microscaling (MX) tensors, in which 32 elements of 4, 6 or 8 bits share one scale.

>>> import numpy as np
>>> import microscale as ms
>>> packed = ms.quantize(np.full((4, 64), 0.7), "mxfp4")
>>> packed.linear(np.ones(64, np.float32))
array([48., 48., 48., 48.], dtype=float32)

Errors are built-in exceptions. `microscale.torch` and `microscale.ray` need their libraries;
nothing else needs more than numpy.
"""

from ._callbacks import Progress, get_num_threads, set_num_threads
from ._casts import decode, encode
from ._checkpoint import Checkpoint, TensorInfo, open, save
from ._converting import convert_checkpoint, dequantize_checkpoint, quantize_checkpoint
from ._measuring import check, compare, evaluate, formats, inspect
from ._native import VERSION as __version__
from ._quantizing import fake_quantize, quantize
from ._reports import (
    AnswerCounts,
    CandidateScore,
    CandidateScores,
    CodeUsage,
    Comparison,
    EngineReport,
    ErrorStats,
    Finding,
    FormatScore,
    FormatScores,
    Health,
    Inspection,
    Report,
    Score,
    TensorComparison,
    TensorInspection,
    TensorReport,
)
from ._tensor import MxTensor

__all__ = [
    "AnswerCounts", "CandidateScore", "CandidateScores",
    "Checkpoint", "CodeUsage", "Comparison", "EngineReport", "ErrorStats", "Finding", "FormatScore",
    "FormatScores", "Health", "Inspection", "MxTensor", "Progress", "Report", "Score",
    "TensorComparison", "TensorInfo", "TensorInspection", "TensorReport", "__version__", "check",
    "compare", "convert_checkpoint", "decode", "dequantize_checkpoint", "encode", "evaluate",
    "fake_quantize", "formats", "get_num_threads", "inspect", "open", "quantize",
    "quantize_checkpoint", "save", "set_num_threads",
]  # fmt: skip
