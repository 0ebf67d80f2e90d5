"""The Fisher matrices of the projections' outputs, from a backward pass. `fisher.rs` says what they
are for. They wait off the device, so that memory does not grow with the model's depth.
"""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._backward import BackwardPass
from ._paging import Spill
from ._projections import Projection, Subject, on_host, rows_of, times


class Curvature:
    """The blocks for each of a projection's cuts. The experts of a layer share theirs."""

    def __init__(self, undo: ExitStack) -> None:
        self._spill = Spill(undo)
        self._blocks: dict[tuple[object, int], list[Callable[[], Tensor]]] = {}
        # Experts are solved on several threads.
        self._lock = threading.Lock()

    def of(self, kind: object, first_row: int) -> list[Any]:
        with self._lock:
            return [on_host(read()) for read in self._blocks.get((kind, first_row), [])]

    def add(self, kind: object, first_row: int, blocks: list[Tensor]) -> None:
        for block, earlier in zip(blocks, self.of(kind, first_row), strict=False):
            block += torch.from_numpy(earlier).to(block.device)
        self._blocks[kind, first_row] = [self._spill.put(block) for block in blocks]


class CurvaturePass(BackwardPass):
    """Adds the backward passes that are made until `undo` to `curvature`."""

    def __init__(self, subject: Subject, curvature: Curvature, undo: ExitStack) -> None:
        super().__init__(subject, undo)
        self._curvature = curvature
        self._ups = {up for block in subject.experts for up in block.ups}
        #: The gradients that the latest kind of projection has had, in one call or in several.
        self._latest: Projection | None = None
        self._gradients: list[Tensor] = []

    def backward(self, projection: Projection, gradient: Tensor) -> Tensor:
        outputs, inputs = projection.shape
        # Those of an MLP's inputs gain nothing, and would take most of the room.
        is_up = projection in self._ups if projection.is_routed else outputs > 2 * inputs
        if projection.treatment and not is_up:
            if self._latest and self._latest.kind != projection.kind:
                self._add()
            self._latest = projection
            self._gradients.append(rows_of(gradient).clone())
        return super().backward(projection, gradient)

    def backpropagate(self, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        super().backpropagate(outputs, gradients)
        self._add()

    def _add(self) -> None:
        if self._latest is None:
            return
        gradients = torch.cat(self._gradients)
        gradients *= (gradients.square().mean(1, keepdim=True) + 1e-38) ** -0.25
        for part, rows in self._latest.cuts():
            count = math.ceil(part.rows.shape[0] / _native.FISHER_BLOCK_LEN)
            blocks = [times(each.T, each) for each in gradients[:, rows].tensor_split(count, 1)]
            self._curvature.add(self._latest.kind, rows.start, blocks)
        self._latest, self._gradients = None, []
