"""Autograd functions: the straight-through estimator, and the backward of a quantized product."""

from collections.abc import Callable
from typing import Any

import torch

from .._tensor import MxTensor


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(
        values: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        return change(values)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: torch.Tensor) -> None:
        """`torch.func` needs this step to stand apart, even with nothing to save."""

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class PackedProduct(torch.autograd.Function):
    """A product whose weights are dequantized only in backward, to contract their other axis."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, weights: MxTensor) -> torch.Tensor:
        context.weights = weights if weights.axis == 1 else weights.T
        return weights.linear(x.detach())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient @ context.weights.dequantize(gradient.dtype).to(gradient.device), None
