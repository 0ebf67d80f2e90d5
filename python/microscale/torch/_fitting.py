"""The least-squares problem of one projection, from what the passes have brought to it.

With `x'` for a token's input in the model as it is quantized so far, the projection is to give what
it gives in the original. If that is added to a residual stream, it is the sum that is to be the
same, so the projection also makes up for what the stream has drifted. Errors then count relative to
the size of that sum, which a norm is likely to divide them by. `layer_fit.rs` has the equations.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .. import _native
from ._curvature import Curvature
from ._passes import Pass, Visit
from ._projections import Part, Projection, Subject, joined, on_host, rounded, rows_of, times
from ._solver import Solver

#: A squared distance, relative to that from the mean. Two unrelated tokens have about 2.
_NEAR = 0.5


class Record(Protocol):
    def __call__(
        self,
        projection: Projection,
        part: Part,
        weight: Tensor,
        quantized: _native.Quantized,
        input_amax: float,
    ) -> None:
        """Takes the codes of some rows, whose smoothed values are `weight`."""


@dataclass(frozen=True)
class Sample:
    """What one batch brings to a projection."""

    quantized: Pass
    #: The original, if it has the same tokens here.
    original: Pass | None
    #: The batch's attention mask, which may be for other tokens than these.
    mask: Tensor | None

    @property
    def tokens(self) -> int:
        assert self.quantized.visit is not None
        return self.quantized.visit.input.shape[:-1].numel()

    @property
    def has_total(self) -> bool:
        return bool(self.original and self.original.visit and self.original.visit.total)

    @contextmanager
    def visits(self) -> Iterator[tuple[Visit, Visit | None]]:
        """The quantized model's and the original's, with their tensors on the device."""
        with ExitStack() as stack:
            for pass_ in filter(None, [self.quantized, self.original]):
                stack.enter_context(pass_.resident())
            assert self.quantized.visit is not None
            yield self.quantized.visit, self.original.visit if self.original else None

    def unmasked(self, rows: Tensor) -> Tensor:
        if self.mask is None or self.mask.numel() != len(rows):
            return rows
        return rows[self.mask.to(rows.device).flatten()]


@dataclass
class _Inputs:
    """The statistics of inputs that several projections may read."""

    places: list[tuple[object, ...]] | None
    solver: Solver
    #: `Σ (x - x') x'ᵀ`, which a weight matrix turns into its residual correlation.
    cross: Tensor
    amax: float


class Fitter:
    """Solves one projection after another, and gives the results to `record`."""

    def __init__(self, subject: Subject, record: Record, curvature: Curvature) -> None:
        #: The experts that have borrowed tokens.
        self.undersampled = 0
        self.tick: Callable[[], object] = subject.tick
        self._record, self.curvature = record, curvature
        self._inputs: _Inputs | None = None
        self._input_amax = 0.0
        self._weight_amaxes: dict[int, float] = {}
        self._groups: dict[int, list[Projection]] = defaultdict(list)
        for projection in subject.projections:
            groups = {part.treatment.group for part in projection.parts if part.treatment}
            for group in groups - {None}:
                self._groups[group].append(projection)  # type: ignore[index]
        self._tables = {
            projection
            for module in subject.model.modules()
            if isinstance(module, torch.nn.Embedding)
            for projection in getattr(module.weight, "matrices", ())
        }

    def fit(
        self, projection: Projection, samples: Sequence[Sample], keeps_values: bool
    ) -> tuple[Tensor, Tensor] | None:
        """Gives its weights before and after. An original that has a total is filled."""
        if any(sample.has_total for sample in samples):
            self.forget_inputs()
            weight, self._input_amax = projection.read(), input_amax(projection, samples)
            solver, correlation = self._of_totals(projection, samples, weight)
            return weight, self.solve(projection, weight, solver, correlation, self._input_amax)

        inputs = self._of_inputs(projection, samples)
        self._input_amax, kept = inputs.amax, []
        for part, rows, weight in projection.pieces():
            # A head that is also the embedding must stay near it, and cannot make up for the
            # layers.
            correlation = None if projection in self._tables else weight.float() @ inputs.cross
            values = self._solve(
                projection, part, rows, weight, inputs.solver, correlation, inputs.amax
            )
            kept += [(weight, values)] if keeps_values else []
        return (joined([w for w, _ in kept]), joined([v for _, v in kept])) if kept else None

    def solve(
        self,
        projection: Projection,
        weight: Tensor,
        solver: Solver,
        correlation: Tensor,
        amax: float,
    ) -> Tensor:
        """The values that all of `weight` is quantized to."""
        return joined(
            [
                self._solve(projection, part, rows, weight[rows], solver, correlation[rows], amax)
                for part, rows in projection.cuts()
            ]
        )

    def round(self, projection: Projection, activity: Tensor, amax: float) -> None:
        """Rounds to nearest, with each input channel's error weighted by its activity."""
        for part, _, weight in projection.pieces():
            self.tick()
            if part.treatment and part.quantizes:
                weight = part.reordered(weight)
                arrays = on_host(weight), on_host(part.reordered(activity))
                codes = part.treatment.round_by_importance(
                    *arrays, self._weight_amax(part.treatment)
                )
                self._record(projection, part, weight, codes, amax)

    def rounded(self, projection: Projection, x: Tensor, amax: float | None = None) -> Tensor:
        """Inputs as engines will round them, by default for the projection that was fitted last."""
        treatment, amax = projection.treatment, self._input_amax if amax is None else amax
        return rounded(x, treatment.input_rounding(amax) if treatment else None)

    def forget_inputs(self) -> None:
        self._inputs = None

    def _solve(
        self,
        projection: Projection,
        part: Part,
        rows: slice,
        weight: Tensor,
        solver: Solver,
        correlation: Tensor | None,
        input_amax: float,
    ) -> Tensor:
        if part.treatment is None or not part.quantizes:
            return weight
        amax = self._weight_amax(part.treatment)
        if (order := part.input_order) is not None:
            weight, solver = weight[:, order], solver.reordered(order)
            correlation = None if correlation is None else correlation[:, order]
        fisher = self.curvature.fisher(projection, rows)
        codes, values = solver.solve(
            weight.float(), correlation, part.treatment, amax, fisher, self.tick
        )
        self._record(projection, part, weight, codes, input_amax)
        return values if order is None else values[:, order.argsort()]

    def _weight_amax(self, treatment: _native.Treatment) -> float:
        """A bound on the fitted weights of all that share its global scale."""
        if (group := treatment.group) is None:
            return 1.0
        if group not in self._weight_amaxes:
            pieces = (piece for member in self._groups[group] for piece in member.pieces())
            amax = max(float(weight.abs().max()) for *_, weight in pieces)
            self._weight_amaxes[group] = _native.HEADROOM * amax
        return self._weight_amaxes[group]

    def _of_inputs(self, projection: Projection, samples: Sequence[Sample]) -> _Inputs:
        places = _places(projection, samples)
        if self._inputs is not None and places is not None and places == self._inputs.places:
            return self._inputs
        # The last one goes first, so that memory never holds two.
        self.forget_inputs()
        width, amax = projection.shape[1], input_amax(projection, samples)
        solver = Solver(width, projection.device)
        cross = torch.zeros(width, width, device=projection.device)
        counts = [sample.tokens for sample in samples]
        each_weights = self.curvature.token_weights(projection, sum(counts)).split(counts)
        for sample, weights in zip(samples, each_weights, strict=True):
            self.tick()
            with sample.visits() as (quantized, original):
                x = rows_of(self.rounded(projection, quantized.input, amax))
                kept = sample.unmasked(x * weights)
                solver.add(kept)
                if original:
                    exact = rows_of(original.input)
                    gaps = (exact - x).mul_(weights * is_near(exact, rows_of(quantized.input)))
                    cross += times(sample.unmasked(gaps).T, kept)
        self._inputs = _Inputs(places, solver, cross, amax)
        return self._inputs

    def _of_totals(
        self, projection: Projection, samples: Sequence[Sample], weight: Tensor
    ) -> tuple[Solver, Tensor]:
        solver = Solver(projection.shape[1], projection.device)
        correlation = torch.zeros(weight.shape, device=projection.device)
        for sample in samples:
            self.tick()
            with sample.visits() as (quantized, original):
                x = rows_of(self.rounded(projection, quantized.input))
                if not (original and original.total and quantized.total):
                    solver.add(sample.unmasked(x))
                    continue
                (total, factor), (rest, _) = original.total, quantized.total
                total, rest = (term.reshape(len(x), -1) for term in [total, rest])
                is_same = is_near(rows_of(original.input), rows_of(quantized.input))
                is_same &= is_near(total.float(), rest.float())
                original.fill(times(original.input, weight.T))
                total = original.total[0].reshape(len(x), -1).float()
                units = unit_of(total)
                gaps = (total - rest).div_(factor).sub_(times(x, weight.T))
                x = sample.unmasked(x * units)
                solver.add(x)
                correlation += times(sample.unmasked(gaps.mul_(units * is_same)).T, x)
        return solver, correlation


def input_amax(projection: Projection, samples: Sequence[Sample]) -> float:
    """The largest input of a projection, if engines round its inputs."""
    amax, treatment = 0.0, projection.treatment
    for sample in samples if treatment and treatment.input_rounding(1.0) else []:
        with sample.visits() as (quantized, _):
            magnitudes = sample.unmasked(rows_of(quantized.input)).abs()
            amax = max(amax, float(magnitudes.nan_to_num(0, 0).max()))
    return amax


def unit_of(rows: Tensor) -> Tensor:
    """What a norm multiplies each row by."""
    return (_squares(rows) / rows.shape[1] + 1e-12).rsqrt()


def is_near(original: Tensor, quantized: Tensor) -> Tensor:
    """For each row, whether it is much nearer to the original's than another token would be. Where
    a model sorts or chooses its tokens, the two passes need not agree."""
    return _squares(original - quantized) <= _NEAR * _squares(original - original.mean(0))


def _squares(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True).square()


def _places(projection: Projection, samples: Sequence[Sample]) -> list[tuple[object, ...]] | None:
    """What tells the inputs from any others, if they cannot change unseen."""
    inputs = [sample.quantized.visit.input for sample in samples if sample.quantized.visit]
    if any(x.is_inference() for x in inputs):
        return None
    rounding = projection.treatment and projection.treatment.input_rounding(1.0)
    return [(rounding,)] + [
        (weakref.ref(x.untyped_storage()), x.storage_offset(), x.shape, x.stride(), x._version)
        for x in inputs
    ]
