"""Fitting a model's projections one after another, of which nothing is known but how to call it.

Each batch goes through the model twice, side by side: through the original, and through the model
as it is quantized so far. Every pass is held when it first multiplies by a matrix that is yet to be
quantized. Once all are held, the earliest such matrix is solved for the inputs that they have
brought, and they go on. So the model runs each batch once in each form, and reads each weight once.
"""

import inspect
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ._experts import fit_experts
from ._fitting import Fitter, Sample
from ._paging import Pager, free_bytes
from ._passes import Pass, RngState, Visit, copied_to
from ._projections import SOLVED_LEN, DryProducts, Experts, Products, Projection, Subject, times

#: Each pass has a team of torch's threads, and a process can have only so many.
_MOST_THREADS = 2048
#: What cuBLAS may keep for each thread.
_WORKSPACE_BYTES = 32 << 20


@dataclass(frozen=True)
class _Pair:
    """The two passes of one batch, which draw the same random numbers."""

    original: Pass
    quantized: Pass
    mask: Tensor | None

    def sample_at(self, target: Projection | Experts) -> Sample | None:
        original, quantized = self.original.visit, self.quantized.visit
        if quantized is None or quantized.target is not target:
            return None
        is_paired = (
            original is not None
            and original.target is target
            and original.input.shape == quantized.input.shape
            and (original.total is None) == (quantized.total is None)
        )
        return Sample(self.quantized, self.original if is_paired else None, self.mask)


class Lockstep(Products):
    """The passes of all batches, until `undo`. What is fitted is taken out of `pending`."""

    def __init__(
        self,
        subject: Subject,
        batches: Sequence[Any],
        pending: set[Projection],
        fitter: Fitter,
        head: Projection | None,
        undo: ExitStack,
    ) -> None:
        self._pending = pending
        self._subject, self._fitter, self._head = subject, fitter, head
        self._ranks = _ranks(subject)
        self._dry = DryProducts()
        #: The latest weights in each model, for the passes that use them again.
        self._latest: tuple[Projection, Tensor, Tensor] | None = None

        device = subject.projections[0].device
        workspaces = 2 * len(batches) * _WORKSPACE_BYTES * (device.type == "cuda")
        pager = Pager(free_bytes(device) * 3 // 4 - solving_bytes(pending) - workspaces, undo)
        _limit_threads(2 * len(batches), undo)
        undo.enter_context(subject.using(self))

        def start(batch: Any, seed: int, is_original: bool) -> Pass:
            call = partial(call_with, subject.model, batch, device)
            new = Pass(call, RngState(device, seed), pager, is_original)
            undo.callback(new.abandon)
            return new

        self._pairs = [
            _Pair(start(batch, seed, True), start(batch, seed, False), _padding_mask(batch))
            for seed, batch in enumerate(batches)
        ]
        self._passes = [each for pair in self._pairs for each in [pair.original, pair.quantized]]

    def begin(self, saved: BinaryIO | None = None) -> None:
        """Brings all passes to their first pending product. With the state that was `saved` there,
        they get there by a dry run."""
        self.is_dry = saved is not None
        for pass_ in self._passes:
            with pass_.resident():
                pass_.advance()
        self.is_dry = False
        if saved is None:
            return
        for pass_ in self._passes:
            with pass_.resident():
                pass_.activations.load(saved)

    def save(self, file: BinaryIO) -> None:
        self._fitter.forget_inputs()
        for pass_ in self._passes:
            with pass_.resident():
                pass_.activations.save(file)

    def next_target(self) -> Projection | Experts | None:
        held_at = [pair.quantized.visit.target for pair in self._pairs if pair.quantized.visit]
        return min(held_at, key=self._ranks.__getitem__, default=None) if self._pending else None

    def fit(self, target: Projection | Experts) -> None:
        """Quantizes the target, and lets the passes go on that are held at it."""
        self._subject.place, self._latest = target.name, None
        samples = [sample for pair in self._pairs if (sample := pair.sample_at(target))]
        held = [pass_ for pass_ in self._passes if pass_.visit and pass_.visit.target is target]
        filled = {sample.original for sample in samples if sample.has_total}
        if isinstance(target, Experts):
            fit_experts(self._fitter, target, samples, held)
            self._pending -= {*target.ups, *target.downs}
        else:
            weights = self._fitter.fit(target, samples, keeps_values=target is not self._head)
            self._pending.remove(target)
            self._latest = weights and (target, *weights)
        for pass_ in held if self._pending else []:
            with pass_.resident():
                if isinstance(target, Projection) and pass_ not in filled:
                    self._fill(pass_, target)
                pass_.advance()

    def forward(self, projection: Projection, x: Tensor) -> Tensor:
        current = threading.current_thread()
        if not isinstance(current, Pass):
            return projection.apply(x)
        current.hold()
        # Where a router is the model's own affair, the original may choose other tokens.
        is_skipped = current.is_original and projection.is_routed or x.numel() == 0
        if projection in self._pending and not is_skipped:
            may_defer = not projection.is_routed and projection is not self._head
            return current.wait_for(Visit(projection, x), projection.shape[0], may_defer)
        if self.is_dry:
            return self._dry.forward(projection, x)
        return self._product(projection, x, current.is_original)

    def experts(self, block: Experts, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor | None:
        current = threading.current_thread()
        if not isinstance(current, Pass):
            return None
        current.hold()
        if self._pending.isdisjoint([block.ups[0], block.downs[0]]):
            return self._dry.experts(block, x, chosen, weights) if self.is_dry else None
        return current.wait_for(Visit(block, x, (chosen, weights)), x.shape[1], may_defer=True)

    def _fill(self, pass_: Pass, projection: Projection) -> None:
        assert pass_.visit is not None
        pass_.visit.fill(self._product(projection, pass_.visit.input, pass_.is_original))

    def _product(self, projection: Projection, x: Tensor, is_original: bool) -> Tensor:
        if self._latest is None or self._latest[0] is not projection:
            return projection.apply(x)
        if is_original:
            return times(x, self._latest[1].T)
        return times(self._fitter.rounded(projection, x), self._latest[2].T)


def solving_bytes(projections: Collection[Projection]) -> int:
    """The most that solving one takes: the Hessian and its factor, and copies of the weights."""
    shapes = {projection.shape for projection in projections}
    each = (3 * inputs**2 + 8 * min(outputs * inputs, SOLVED_LEN) for outputs, inputs in shapes)
    return 4 * max(each, default=0)


def call_with(model: Callable[..., Any], batch: Any, device: torch.device) -> Any:
    batch = copied_to(device, batch)
    if not isinstance(batch, dict):
        return model(*batch) if isinstance(batch, list | tuple) else model(batch)
    # A KV cache would hold the keys and values of all layers.
    if "use_cache" in inspect.signature(getattr(model, "forward", model)).parameters:
        batch.setdefault("use_cache", False)
    return model(**batch)


def _ranks(subject: Subject) -> dict[Projection | Experts, tuple[int, ...]]:
    """Of passes that are held at different places, those at the least rank are behind."""
    modules: dict[str, int] = {}
    ranks: dict[Projection | Experts, tuple[int, ...]] = {}
    for number, projection in enumerate(subject.projections):
        module = modules.setdefault(projection.module, number)
        # Experts run one after another, and each with all of its matrices.
        ranks[projection] = (not projection.is_routed, module, projection.index, number)
    return ranks | {block: (True, *ranks[block.ups[0]][1:]) for block in subject.experts}


def _limit_threads(passes: int, undo: ExitStack) -> None:
    threads = torch.get_num_threads()
    if passes * threads > _MOST_THREADS:
        undo.callback(torch.set_num_threads, threads)
        torch.set_num_threads(_MOST_THREADS // passes)


def _padding_mask(batch: Any) -> Tensor | None:
    """The batch's `attention_mask` if it marks padding. Additive masks go by the same name."""
    # sentence-transformers takes its features as one argument.
    keywords = batch[0] if isinstance(batch, list | tuple) and batch else batch
    mask = keywords.get("attention_mask") if isinstance(keywords, Mapping) else None
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    is_token = mask == 1
    return is_token if is_token.any() and (is_token | (mask == 0)).all() else None
