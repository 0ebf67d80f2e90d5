"""Fitting a block of fused experts, each on the tokens that the original's router gives it.

An expert with few tokens borrows others from all over the block, at a lower weight. A token's
experts share the correction of its stream's drift, by their routing weights.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .. import _native
from ._fitting import Fitter, Sample, input_amax, is_near, unit_of
from ._paging import storages_in
from ._passes import Pass
from ._projections import Experts, Projection, rows_of, times
from ._solver import Solver

#: The weight of a borrowed token, relative to the mean weight of the routed tokens.
_BORROWED_WEIGHT = 0.5
#: The most values in each stream that are gathered for some experts at a time.
_GATHERED_LEN = 1 << 23
#: The experts that are solved at once, so that a GPU works on one while the host rounds others.
_OVERLAP = 4


@dataclass
class _Tokens:
    """The tokens of one expert, by their number among those of all batches."""

    expert: int
    numbers: Tensor
    #: Zero for a borrowed token.
    routing_weights: Tensor
    #: The multiplier of each token's errors.
    weights: Tensor


def fit_experts(
    fitter: Fitter, block: Experts, samples: Sequence[Sample], held: Sequence[Pass]
) -> None:
    """Quantizes all experts of a block, and fills the visits of the passes that are held at it."""
    fitter.forget_inputs()
    batches = _Batches(samples)
    token_weights = fitter.curvature.token_weights(block.ups[0], sum(s.tokens for s in samples))
    fit = partial(_fit_expert, fitter, block, input_amax(block.ups[0], samples), token_weights)
    device, width = block.ups[0].device, block.ups[0].shape[1]
    pager = samples[0].quantized.pager
    # Gathering reads all passes, which is slow once they are paged out.
    most = max(_GATHERED_LEN, pager.room // 64 if pager.is_paging else 0) // width
    # torch loads its solvers on their first use, which must not be on several threads at once.
    torch.linalg.cholesky_ex(torch.ones(1, 1, device=device))
    with ThreadPoolExecutor(_OVERLAP) as pool:
        each: Callable[..., Iterator[tuple[Tensor, Tensor]]] = (
            map if device.type == "cpu" else pool.map
        )
        group: list[_Tokens] = []
        for expert in range(len(block.ups)):
            group.append(batches.tokens_of(expert))
            fitter.undersampled += bool((group[-1].routing_weights == 0).any())
            if sum(len(tokens.numbers) for tokens in group) >= most or expert == len(block.ups) - 1:
                batches.scatter(group, list(each(fit, group, batches.gather(group))))
                group = []
    for pass_ in held:
        with pass_.resident():
            visit = pass_.visit
            assert visit is not None
            summed = batches.sums.pop(pass_, None)
            visit.fill(block.forward(visit.input, *visit.routing) if summed is None else summed)


class _Batches:
    """The tokens of all batches as one list, whose values stay with their passes."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = samples
        #: The weighted outputs so far, in each pass.
        self.sums: dict[Pass, Tensor] = {}
        routings, counts = [], []
        for sample in samples:
            with sample.visits() as (quantized, original):
                chosen, weights = (original or quantized).routing
                routings.append((chosen.cpu().clone(), weights.float().cpu().clone()))
                counts.append(sample.unmasked(torch.arange(len(chosen), device="cpu")))
                for pass_ in filter(None, [sample.quantized, sample.original]):
                    self.sums[pass_] = torch.zeros_like(quantized.input, dtype=torch.float32)
                    pass_.activations.add(storages_in([self.sums[pass_]]))
        self._chosen, self._weights = (torch.cat(each) for each in zip(*routings, strict=True))
        self._starts = torch.tensor([0, *(len(c) for c, _ in routings)], device="cpu").cumsum(0)
        #: The tokens that are no padding.
        self._real = torch.cat(
            [each + start for each, start in zip(counts, self._starts[:-1], strict=True)]
        )
        self._squares = self._weights.square().sum(1).clamp(min=1e-30)

    def tokens_of(self, expert: int) -> _Tokens:
        routing_weights = (self._weights * (self._chosen == expert)).sum(1)
        weights, own = torch.zeros_like(routing_weights), routing_weights[self._real].abs()
        count, real = int(own.count_nonzero()), len(self._real)
        if (lacking := min(_native.ENOUGH_TOKENS, real) - count) > 0:
            weights[self._real[torch.arange(lacking, device="cpu") * real // lacking]] = (
                _BORROWED_WEIGHT
            )
        if count:
            routed = self._real[own != 0]
            weights[routed] = (own[own != 0] * (count / own.sum())).clamp(min=1e-6)
        (numbers,) = ((weights != 0) | (routing_weights != 0)).nonzero(as_tuple=True)
        return _Tokens(expert, numbers, routing_weights[numbers], weights[numbers])

    def gather(self, group: Sequence[_Tokens]) -> list[list[Tensor]]:
        """For each expert, its tokens' inputs in both models, and if its outputs are added to a
        stream, the original's and each token's drift for a routing weight of 1."""
        gathered: list[list[list[Tensor]]] = [[] for _ in group]
        has_totals = all(sample.has_total for sample in self._samples)
        for number, sample in enumerate(self._samples):
            with sample.visits() as (quantized, original):
                x = rows_of(quantized.input)
                exact = rows_of(original.input) if original else x
                values = [torch.where(is_near(exact, x), exact, x), x]
                if has_totals and original and original.total and quantized.total:
                    (stream, factor), (drifted, _) = original.total, quantized.total
                    stream, drifted = (
                        term.reshape(x.shape).float() / factor for term in [stream, drifted]
                    )
                    squares = self._squares[self._starts[number] :][: len(x), None].to(x.device)
                    values += [stream, (stream - drifted) * is_near(stream, drifted) / squares]
                rows, spans = self._rows_in(number, group, x.device)
                lens = [span.stop - span.start for span in spans]
                pieces = zip(*(each[rows].split(lens) for each in values), strict=True)
                for of_expert, piece in zip(gathered, pieces, strict=True):
                    of_expert.append(list(piece))
        return [[torch.cat(each) for each in zip(*pieces, strict=True)] for pieces in gathered]

    def scatter(self, group: Sequence[_Tokens], outputs: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Adds each expert's weighted outputs, in the original and in the quantized model."""
        for number, sample in enumerate(self._samples):
            with sample.visits():
                rows, spans = self._rows_in(number, group, outputs[0][0].device)
                each_rows = rows.split([span.stop - span.start for span in spans])
                for own_rows, span, both in zip(each_rows, spans, outputs, strict=True):
                    for pass_, output in zip(
                        [sample.original, sample.quantized], both, strict=True
                    ):
                        if pass_:
                            self.sums[pass_].index_add_(0, own_rows, output[span])

    def _rows_in(
        self, batch: int, group: Sequence[_Tokens], device: torch.device
    ) -> tuple[Tensor, list[slice]]:
        """The rows of a batch for one expert after another, and their places among each one's."""
        ends = self._starts[batch : batch + 2]
        spans = [slice(*torch.searchsorted(tokens.numbers, ends).tolist()) for tokens in group]
        rows = [tokens.numbers[span] for tokens, span in zip(group, spans, strict=True)]
        return (torch.cat(rows) - ends[0]).to(device), spans


@torch.no_grad()
def _fit_expert(
    fitter: Fitter,
    block: Experts,
    amax: float,
    token_weights: Tensor,
    tokens: _Tokens,
    values: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """Quantizes one expert, and gives its weighted outputs in both models."""
    expert, (exact, x, *stream) = tokens.expert, values
    up, down = block.ups[expert], block.downs[expert]
    routing, weights = (
        each[:, None].to(x.device) for each in [tokens.routing_weights, tokens.weights]
    )

    def fit(
        projection: Projection, weight: Tensor, x: Tensor, y: Tensor, weights: Tensor, amax: float
    ) -> Tensor:
        if projection.treatment is None:
            return times(x, weight.T)
        x = fitter.rounded(projection, x, amax)
        solver, weighted = Solver(x.shape[1], x.device), x * weights
        solver.add(weighted)
        correlation = times((y - times(x, weight.T)).mul_(weights).T, weighted)
        return times(x, fitter.solve(projection, weight, solver, correlation, amax).T)

    up_weight, down_weight = up.read().float(), down.read().float()
    projected = times(exact, up_weight.T)
    targets = times(block.activate(expert, projected), down_weight.T)
    original = block.biased(expert, targets) * routing
    up_weights = weights * token_weights[tokens.numbers]
    inner = block.activate(expert, fit(up, up_weight, x, projected, up_weights, amax))
    if stream:
        weights, targets = weights * unit_of(stream[0] + original), targets + routing * stream[1]
    inner_amax = float(inner.abs().nan_to_num(0, 0).max())
    outputs = fit(down, down_weight, inner, targets, weights, inner_amax)
    return original, block.biased(expert, outputs) * routing
