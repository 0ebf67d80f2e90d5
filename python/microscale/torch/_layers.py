"""Calibrating a checkpoint's layers, and handing each to the library as soon as it is finished."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from torch import Tensor

from .. import _native
from ._curvature import Curvature
from ._fitting import Fitter
from ._lockstep import Lockstep
from ._projections import Experts, Part, Projection, Subject, on_host
from ._smoothing import Smoothing, Survey


class Layers:
    """The first of the `state_files` has the state to resume from, and they alternate."""

    def __init__(
        self,
        subject: Subject,
        projections: Sequence[Projection],
        survey: Survey,
        smoothing: Smoothing,
        curvature: Curvature,
        state_files: Sequence[Path],
        link: _native.Link,
    ) -> None:
        self._subject, self._survey, self._smoothing, self._link = subject, survey, smoothing, link
        self._files = list(state_files)
        self._fitter, self._results = Fitter(subject, self._record, curvature), _native.Layer()
        self._finished: list[str] = []
        #: The quantized projections of each unfinished layer, and those that have no codes yet.
        self._left: dict[str, list[Projection]] = defaultdict(list)
        self._pending: set[Projection] = set()
        for projection in projections:
            if projection.treatment:
                self._left[projection.layer].append(projection)

    def begin(self, saved: BinaryIO | None) -> None:
        self._finished = np.load(saved).tolist() if saved else []
        for layer in self._finished:
            del self._left[layer]
        self._pending.update(*self._left.values())
        self._link.start("calibrating", len(self._pending))

    def add_cache_ranges(self, ranges: dict[Projection, list[float]]) -> None:
        for keys, amaxes in ranges.items():
            self._results.add_cache_ranges(keys.parts[0].rows, amaxes)
        if not self._left:
            self._finish([], None)

    def round_all(self) -> None:
        for layer in list(self._left):
            self._finish([layer], None)

    def fit_all(
        self,
        batches: Sequence[Any],
        head: Projection | None,
        saved: BinaryIO | None,
        undo: ExitStack,
    ) -> None:
        if not self._pending:
            return
        lockstep = Lockstep(self._subject, batches, self._pending, self._fitter, head, undo)
        lockstep.begin(saved)
        begun: dict[str, None] = {}
        while target := lockstep.next_target():
            if begun and target.layer not in begun and self._can_finish(list(begun), target):
                self._finish(list(begun), lockstep)
                begun.clear()
            begun[target.layer], before = None, len(self._pending)
            lockstep.fit(target)
            self._link.advance(before - len(self._pending))
        self._finish(list(self._left), None)

    def _can_finish(self, layers: Sequence[str], following: Projection | Experts) -> bool:
        left = self._pending.intersection(p for layer in layers for p in self._left[layer])
        # Amid a model's own loop over experts, a dry run may not come to the same state.
        is_in_loop = isinstance(following, Projection) and following.is_routed
        return all(projection.is_routed for projection in (self._pending if is_in_loop else left))

    def _finish(self, layers: Sequence[str], lockstep: Lockstep | None) -> None:
        for layer in layers:
            self._round(self._left.pop(layer))
            self._smoothing.add_to(self._results, layer)
        self._results.add_undersampled(self._fitter.undersampled)
        self._fitter.undersampled = 0
        self._finished += layers
        self._files.reverse()
        with self._files[0].open("wb") as file:
            np.save(file, np.array(self._finished, str))
            if lockstep:
                lockstep.save(file)
            file.flush()
            os.fsync(file.fileno())
        self._link.finish(self._results)

    def _round(self, layer: Sequence[Projection]) -> None:
        """Rounds what is still pending in a layer. An expert takes the range of all like it."""
        left = [projection for projection in layer if projection in self._pending]
        survey, routed = self._survey, defaultdict[tuple[int, int], float](float)
        for expert in [projection for projection in layer if left and projection.is_routed]:
            routed[expert.shape] = max(routed[expert.shape], survey.amax(expert))
        for projection in left:
            self._subject.place = projection.name
            amax = routed[projection.shape] if projection.is_routed else survey.amax(projection)
            self._fitter.round(
                projection, survey.activity(projection), _native.INPUT_HEADROOM * amax
            )
            self._pending.remove(projection)
            self._link.advance(1)

    def _record(
        self,
        projection: Projection,
        part: Part,
        weight: Tensor,
        quantized: _native.Quantized,
        input_amax: float,
    ) -> None:
        inputs = part.treatment.input_rounding(input_amax) if part.treatment else None
        self._results.add_quantized(part.rows, on_host(weight), quantized, inputs)
