"""A layer's Hessian (H = XᵀX) and residual correlation, for the GPTQ-style solver.

With `x'` for a token's input in the model as it is quantized so far, the layer is to give what it
gives in the original. If that is added to a residual stream, it is the sum that is to be the same,
so the layer also makes up for what the stream has drifted. Errors then count relative to the size
of that sum, which a norm is likely to divide them by.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from .. import _native
from .._arrays import lend
from .._tensor import MxTensor
from ._passes import Visit

#: A squared distance, relative to that from the mean. Two unrelated tokens have about 2.
_NEAR = 0.5


@dataclass(frozen=True)
class Sample:
    """What one batch brings to a layer."""

    quantized: Visit
    #: The same tokens in the original, if they are known to be the same.
    original: Visit | None
    #: The batch's attention mask, which may be for other tokens than these.
    mask: torch.Tensor | None

    def inputs(self) -> torch.Tensor:
        """`x'`, times each token's weight."""
        return self._weighed(self.quantized.input)

    def gaps(self) -> torch.Tensor | None:
        """What the original weights fall short by on `x'`, times each token's weight."""
        if self.original is None:
            return None
        original, quantized = self.original, self.quantized
        is_same_token = _is_near(original.input, quantized.input)
        if original.stream is not None and quantized.stream is not None:
            is_same_token &= _is_near(original.stream, quantized.stream)
        return self._weighed((_sum(original) - _sum(quantized)) * is_same_token)

    def _weighed(self, values: torch.Tensor) -> torch.Tensor:
        values = values.float()
        if self.original is not None and self.original.stream is not None:
            values = values * (_sum(self.original).square().mean(-1, keepdim=True) + 1e-12).rsqrt()
        rows = values.reshape(-1, values.shape[-1])
        if self.mask is None or self.mask.numel() != len(rows):
            return rows
        return rows[self.mask.to(rows.device).flatten()]


class LayerSolver:
    """Solves one layer after another. Layers that read the same inputs share their Hessian."""

    def __init__(self) -> None:
        self._solver: _native.Solver | None = None
        #: While these are held, no others can be in their places.
        self._inputs: list[torch.Tensor] = []
        self._places: list[tuple[object, ...]] | None = None

    def solve(
        self, samples: Sequence[Sample], weight: torch.Tensor, format: str, amax: float
    ) -> MxTensor:
        """`weight` is `[outputs, inputs]`."""
        weight = weight.float()
        residual_correlation = weight.new_zeros(weight.shape)
        for sample in samples:
            if (gaps := sample.gaps()) is not None:
                residual_correlation.addmm_(gaps.T, sample.inputs())
        return MxTensor(
            self._solver_for(samples).quantize(
                lend(weight), lend(residual_correlation), format, amax
            )
        )

    def _solver_for(self, samples: Sequence[Sample]) -> _native.Solver:
        places = _places(samples)
        if self._solver is not None and places is not None and places == self._places:
            return self._solver
        # The last one goes first, so that memory never holds two.
        self._solver, self._places = None, places
        self._inputs = [sample.quantized.input for sample in samples]
        width = self._inputs[0].shape[-1]
        hessian = self._inputs[0].new_zeros(width, width, dtype=torch.float32)
        for sample in samples:
            inputs = sample.inputs()
            hessian.addmm_(inputs.T, inputs)
        self._solver = _native.Solver(lend(hessian))
        return self._solver


def _is_near(original: torch.Tensor, quantized: torch.Tensor) -> torch.Tensor:
    """For each row, whether it is much nearer to the original's than another token would be. Where
    a model sorts or chooses its tokens, the two passes need not agree."""
    original = original.float()
    mean = original.reshape(-1, original.shape[-1]).mean(0)
    gaps, spreads = (
        (original - other).square().sum(-1, keepdim=True) for other in [quantized, mean]
    )
    return gaps <= _NEAR * spreads


def _sum(visit: Visit) -> torch.Tensor:
    return visit.output.float() if visit.stream is None else visit.output.float() + visit.stream


def _places(samples: Sequence[Sample]) -> list[tuple[object, ...]] | None:
    """What tells the inputs from any others, if they are not weighed and cannot change unseen."""
    inputs = [sample.quantized.input for sample in samples]
    has_stream = any(sample.quantized.stream is not None for sample in samples)
    if has_stream or any(x.is_inference() for x in inputs):
        return None
    return [(x.data_ptr(), x.shape, x.stride(), x._version) for x in inputs]
