"""Concatenating and gathering whole rows of quantized tensors, which never cuts a block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ._tensor import MxTensor, assemble, inner_of

_FACTOR = np.dtype([("value", np.float32), ("divides", bool)])


@dataclass(frozen=True)
class Rows:
    """Quantized rows. Each array has an entry for each row; `factors` are the global scales."""

    format: str
    elements: np.ndarray
    scales: np.ndarray
    factors: np.ndarray

    @staticmethod
    def of(tensors: Sequence[MxTensor]) -> Rows:
        """The rows of one tensor after another, which have the same format and row length."""
        elements = [tensor.elements.reshape(-1, tensor.elements.shape[-1]) for tensor in tensors]
        scales = [tensor.scales.reshape(-1, tensor.scales.shape[-1]) for tensor in tensors]
        factors = [
            _factors(tensor, len(rows)) for tensor, rows in zip(tensors, scales, strict=True)
        ]
        return Rows(tensors[0].format, *map(np.concatenate, [elements, scales, factors]))

    def take(self, indices: np.ndarray) -> Rows:
        return Rows(
            self.format, self.elements[indices], self.scales[indices], self.factors[indices]
        )

    def dividing(self) -> Rows:
        """With NVFP4's global scales inverted, as compressed-tensors stores and so decodes them."""
        if self.format != "nvfp4":
            return self
        factors = self.factors.copy()
        np.reciprocal(factors["value"], out=factors["value"], where=~factors["divides"])
        factors["divides"] = True
        return replace(self, factors=factors)

    def as_tensor(self, shape: Sequence[int], axis: int) -> MxTensor:
        """A tensor with one global scale if the rows allow it, else one for each outer index."""
        for count in [1, shape[1 if axis == 0 else 0]]:
            parts = self.factors.reshape(count, -1)
            if (parts == parts[:, :1]).all():
                factors = parts[:, 0]["value"].tolist(), parts[:, 0]["divides"].tolist()
                return assemble(self.format, shape, axis, self.elements, self.scales, *factors)
        raise ValueError(
            "rows with different nvfp4 global scale factors cannot share one matrix of a stack"
        )


def _factors(tensor: MxTensor, rows: int) -> np.ndarray:
    factors = np.array(list(zip(*inner_of(tensor).factors(), strict=True)), _FACTOR)
    return np.repeat(factors, rows // len(factors))
