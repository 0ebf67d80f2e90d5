"""Each matrix's sensitivity, for a mix, from a backward pass. `sensitivity.rs` has the equation."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from ._backward import BackwardPass
from ._projections import Part, Projection, Subject, joined, on_host, rows_of
from ._solver import Solver

_BLOCK_LEN = 32


@dataclass
class _Calls:
    """What the latest projection has been given, in one call or in several."""

    projection: Projection
    inputs: list[Tensor]
    #: The sums of the squared gradients of each token, and of each output.
    token_squares: list[Tensor]
    output_squares: Tensor


class Sensitivity(BackwardPass):
    """Measures the backward passes that are made until `undo`."""

    def __init__(self, subject: Subject, undo: ExitStack) -> None:
        super().__init__(subject, undo)
        self._losses: dict[Part, float] = defaultdict(float)
        self._inputs: dict[Projection, list[Tensor]] = defaultdict(list)
        self._latest: _Calls | None = None
        self._keeps_inputs = True
        self._layers = subject.layers

    def backpropagate(self, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        super().backpropagate(outputs, gradients)
        self._measure()
        self._inputs.clear()

    def losses(self) -> Iterator[tuple[Part, float]]:
        """For each part, the sum over all tokens of the loss per unit of relative error power."""
        return ((part, loss / 2) for part, loss in self._losses.items())

    def forward(self, projection: Projection, x: Tensor) -> Tensor:
        if self._keeps_inputs and x.numel():
            self._inputs[projection].append(x.detach())
        return projection.apply(x)

    def backward(self, projection: Projection, gradient: Tensor) -> Tensor:
        inputs, squares = self._inputs[projection], rows_of(gradient).square()
        if inputs and len(x := rows_of(inputs.pop())) == len(squares):
            if self._latest is None or self._latest.projection is not projection:
                self._measure()
                self._latest = _Calls(projection, [], [], squares.new_zeros(squares.shape[1]))
            self._latest.inputs.append(x)
            self._latest.token_squares.append(squares.sum(1))
            self._latest.output_squares += squares.sum(0)
        return super().backward(projection, gradient)

    def _run_layer(self, run: Callable[[], Any], is_again: bool) -> Any:
        before, self._keeps_inputs = self._keeps_inputs, is_again
        # What is left of later layers has had no gradient.
        for projection in [p for p in self._inputs if p.layer in self._layers]:
            del self._inputs[projection]
        try:
            return run()
        finally:
            self._keeps_inputs = before

    def _look_up(self, module: nn.Embedding, tokens: Any, rows: Tensor) -> Tensor:
        output = self.leaf(rows)
        mean_squares = rows.detach().float().square().mean(-1)

        def add_loss(gradient: Tensor) -> None:
            for projection in getattr(module.weight, "matrices", ()):
                loss = (gradient.float().square().sum(-1) * mean_squares).sum()
                self._losses[projection.parts[0]] += float(loss)

        self._leaves[-1].register_hook(add_loss)
        return output

    def _measure(self) -> None:
        if (calls := self._latest) is None:
            return
        self._latest = None
        projection, x, tokens = calls.projection, joined(calls.inputs), joined(calls.token_squares)
        weight_squares, exposures, first = x.new_zeros(x.shape[1]), {}, 0
        for part in projection.parts:
            exposures[part] = x.new_zeros(x.shape[1])
            for *_, weight in Projection([part], projection.axis, device=x.device).pieces():
                squares = weight.float().square()
                weight_squares += squares.sum(0)
                exposures[part] += calls.output_squares[first : first + len(weight)] @ squares
                first += len(weight)

        scales = x.new_ones(x.shape[1])
        if projection.subject and projection.layer in projection.subject.layers:
            sums = on_host(x.square().sum(0)), on_host(weight_squares)
            scales = torch.from_numpy(_native.channel_scales(*sums, None)).to(x.device)
        solver = Solver(x.shape[1], x.device)
        solver.add(x / scales * (tokens / tokens.sum().clamp(min=1e-30)).sqrt()[:, None])
        activity = _by_block(solver.factor(_BLOCK_LEN).residual_activity())
        for part, exposure in exposures.items():
            mean_exposure = _by_block(exposure * scales.square()) / _by_block(
                torch.ones_like(scales)
            )
            self._losses[part] += float(activity @ mean_exposure)


def _by_block(values: Tensor) -> Tensor:
    return nn.functional.pad(values, (0, -len(values) % _BLOCK_LEN)).view(-1, _BLOCK_LEN).sum(1)
