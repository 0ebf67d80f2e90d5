"""What errors cost, from a backward pass: the Fisher matrices of the projections' outputs, the
gradients of their inputs, and the weights of their tokens. `sensitivity.rs` says what for.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from ._backward import BackwardPass
from ._paging import Spill
from ._projections import Projection, Subject, on_host, rows_of, times


class Curvature:
    """Fisher matrices wait off the device, so that memory does not grow with the model's depth."""

    def __init__(self, undo: ExitStack) -> None:
        #: The squared gradients of the tokens that each module is given, a batch at a time.
        self.token_squares: dict[str, list[Tensor]] = defaultdict(list)
        #: For each kind of projection, the sum of the squared gradients of each input channel.
        self.channel_squares: dict[object, Tensor] = {}
        self._spill = Spill(undo)
        self._blocks: dict[tuple[object, int], list[Callable[[], Tensor]]] = {}
        # Experts are solved on several threads.
        self._lock = threading.Lock()

    def token_weights(self, projection: Projection, count: int) -> Tensor:
        """A column of `count` multipliers, which are 1 unless just so many tokens were measured."""
        squares = self.token_squares.get(projection.module, [])
        if sum(map(len, squares)) == count:
            weights = torch.cat(squares)
            _native.weigh_tokens(weights.numpy())
            if weights.isfinite().all():
                return weights[:, None].to(projection.device)
        return torch.ones(count, 1, device=projection.device)

    def fisher(self, projection: Projection, rows: slice) -> list[Any]:
        """The blocks for one of its cuts, as smoothed. The experts of a layer share theirs."""
        with self._lock:
            blocks = [read() for read in self._blocks.get((projection.kind, rows.start), [])]
        if blocks and projection.output_scales is not None:
            scales = projection.output_scales[rows].to(blocks[0].device).tensor_split(len(blocks))
            blocks = [block * each.outer(each) for block, each in zip(blocks, scales, strict=True)]
        return [on_host(block) for block in blocks]

    def add_fisher(self, projection: Projection, rows: slice, blocks: list[Tensor]) -> None:
        for block, earlier in zip(blocks, self.fisher(projection, rows), strict=False):
            block += torch.from_numpy(earlier).to(block.device)
        self._blocks[projection.kind, rows.start] = [self._spill.put(block) for block in blocks]


class CurvaturePass(BackwardPass):
    """Adds the backward passes that are made until `undo` to `curvature`."""

    def __init__(
        self, subject: Subject, curvature: Curvature, weighs_tokens: bool, undo: ExitStack
    ) -> None:
        super().__init__(subject, undo)
        self._curvature = curvature
        self._downs = {down for block in subject.experts for down in block.downs}
        #: The gradients that the latest kind of projection has had, in one call or in several.
        self._latest: Projection | None = None
        self._gradients: list[Tensor] = []
        modules = {p.module for p in subject.projections if p.layer in subject.layers}
        for name in modules if weighs_tokens else ():
            module = subject.model.get_submodule(name)
            undo.enter_context(module.register_forward_pre_hook(partial(self._watch_input, name)))

    def backward(self, projection: Projection, gradient: Tensor) -> Tensor:
        outputs, inputs = projection.shape
        # Those of an MLP's inputs gain nothing, and would take most of the room. Experts can share
        # one only where they are known to write to the same stream.
        is_measured = projection in self._downs if projection.is_routed else outputs <= 2 * inputs
        if projection.treatment and is_measured:
            if self._latest and self._latest.kind != projection.kind:
                self._add()
            self._latest = projection
            self._gradients.append(rows_of(gradient).clone())
        of_inputs, sums = super().backward(projection, gradient), self._curvature.channel_squares
        sums[projection.kind] = rows_of(of_inputs).square().sum(0) + sums.get(projection.kind, 0)
        return of_inputs

    def backpropagate(self, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        super().backpropagate(outputs, gradients)
        self._add()

    def _watch_input(self, name: str, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        """The gradient of an input is that of all projections that read it, as their Hessian is."""

        def add(gradient: Tensor) -> None:
            self._curvature.token_squares[name].append(rows_of(gradient).square().sum(1).cpu())

        if arguments and isinstance(arguments[0], Tensor) and arguments[0].requires_grad:
            arguments[0].register_hook(add)

    def _add(self) -> None:
        if self._latest is None:
            return
        gradients = torch.cat(self._gradients)
        gradients *= (gradients.square().mean(1, keepdim=True) + 1e-38) ** -0.25
        for part, rows in self._latest.cuts():
            count = math.ceil(part.rows.shape[0] / _native.FISHER_BLOCK_LEN)
            blocks = [times(each.T, each) for each in gradients[:, rows].tensor_split(count, 1)]
            self._curvature.add_fisher(self._latest, rows, blocks)
        self._latest, self._gradients = None, []
