"""AWQ-style smoothing: a survey of each projection's inputs, and the scales that it gives."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .. import _native
from ._curvature import Curvature
from ._projections import STREAMED_LEN, Experts, Part, Products, Projection, joined, on_host, times
from ._wiring import Fold

#: The mean over an expert's channels counts as much as this many of its tokens.
_PRIOR_TOKENS = 8


@dataclass
class _Channels:
    """Sums and maxima for each input channel."""

    activity: Tensor
    amax: Tensor
    weight_squares: Tensor
    tokens: int = 0


class Survey(Products):
    """The activity and the range of every input channel, from a run of the original."""

    def __init__(self, blocks: Sequence[Experts]) -> None:
        # The experts of a block read the same stream, and share what is known of it.
        self._leaders = {up: block.ups[0] for block in blocks for up in block.ups}
        self._channels: dict[Projection, _Channels] = {}
        self._weighed: set[Projection] = set()

    def forward(self, projection: Projection, x: Tensor) -> Tensor:
        channels, products = self.add(projection, x), []
        for *_, weight in projection.pieces(STREAMED_LEN):
            products.append(times(x, weight.T))
            if projection not in self._weighed:
                channels.weight_squares += weight.square_().sum(0)
        self._weighed.add(projection)
        return joined(products, -1)

    def add(self, projection: Projection, x: Tensor) -> _Channels:
        channels, rows = self._of(projection), x.reshape(-1, x.shape[-1]).abs()
        if len(rows):
            channels.amax = channels.amax.maximum(rows.amax(0))
            channels.activity += rows.square_().sum(0)
            channels.tokens += len(rows)
        return channels

    def activity(self, projection: Projection) -> Tensor:
        """The sum of the squares of each smoothed input."""
        channels = self._of(projection)
        prior = channels.activity.mean() * _PRIOR_TOKENS / max(channels.tokens, 1)
        activity = channels.activity + prior * projection.is_routed
        scales = projection.input_scales
        return activity if scales is None else activity / scales.square()

    def amax(self, projection: Projection) -> float:
        """The largest magnitude among the smoothed inputs."""
        amax, scales = self._of(projection).amax, projection.input_scales
        return float((amax if scales is None else amax / scales.abs()).max())

    def weight_squares(self, projection: Projection) -> Tensor:
        return self._of(projection).weight_squares

    def _of(self, projection: Projection) -> _Channels:
        leader = self._leaders.get(projection, projection)
        if leader not in self._channels:
            zeros = (torch.zeros(leader.shape[1], device=leader.device) for _ in range(3))
            self._channels[leader] = _Channels(*zeros)  # type: ignore[arg-type]
        return self._channels[leader]


class Smoothing:
    """Folds scales into the model, which still computes the same."""

    def __init__(
        self,
        folds: Sequence[Fold],
        blocks: Sequence[Experts],
        vectors: Mapping[Tensor, Part],
        survey: Survey,
        curvature: Curvature,
    ) -> None:
        self._vectors, self._survey, self._curvature = vectors, survey, curvature
        self._experts = {block.ups[0]: block for block in blocks}
        #: By layer, the dense tensors that have changed.
        self._rescaled: dict[str, list[Tensor | Projection]] = defaultdict(list)
        for first in folds:
            for fold in self._for_each_expert(first):
                if self._can_fold(fold):
                    self._fold(fold)

    def add_to(self, results: _native.Layer, layer: str) -> None:
        """Adds the norms, biases and routers of a layer that have changed."""
        for dense in self._rescaled[layer]:
            pieces = (
                [(self._vectors[dense], dense)] if isinstance(dense, Tensor) else dense.pieces()
            )
            for part, *_, values in pieces:
                assert part.treatment is not None
                results.add_rescaled(part.rows, part.treatment, on_host(values.flatten().clone()))

    def _for_each_expert(self, fold: Fold) -> Iterator[Fold]:
        if isinstance(fold.source, Projection) and (block := self._experts.get(fold.source)):
            for up, down in zip(block.ups, block.downs, strict=True):
                yield replace(fold, source=up, readers={down: fold.readers[block.downs[0]]})
        else:
            yield fold

    def _can_fold(self, fold: Fold) -> bool:
        """Whatever stays dense is left as it is, but for norms, biases, routers and gates."""
        source = fold.source
        vectors = [
            tensor
            for tensor in [source, fold.bias and fold.bias.source]
            if isinstance(tensor, Tensor)
        ]
        readers = [part for reader in self._readers(fold) for part in reader.parts]
        dense = [self._vectors[vector] for vector in vectors]
        dense += [part for part in readers if not part.quantizes]
        return (
            any(part.quantizes for part in readers)
            and all(part.quantizes or part.rows.is_gate for part in readers)
            and all(part.treatment and part.treatment.can_rescale for part in dense)
            and (isinstance(source, Tensor) or all(part.quantizes for part in source.parts))
        )

    def _readers(self, fold: Fold) -> dict[Projection, Tensor]:
        return {
            each: channels
            for reader, channels in fold.readers.items()
            for each in (self._experts[reader].ups if reader in self._experts else [reader])
        }

    def _fold(self, fold: Fold) -> None:
        scales, rescaled = self._scales(fold), self._rescaled[next(iter(fold.readers)).layer]
        if (scales == 1).all():
            return
        if isinstance(fold.source, Tensor):
            (offset,) = fold.offsets
            old = fold.source + offset
            self._replace(fold.source, old / scales - offset)
            new = fold.source + offset
            # The scale that the rounded norm really has keeps the model's function exact.
            is_exact = (old != 0) & (new != 0)
            self._replace(fold.source, torch.where(is_exact, fold.source, old - offset))
            scales = torch.where(is_exact, old / new, 1)
            rescaled.append(fold.source)
        else:
            scales = scales.clamp(1 / _native.OUTPUT_RANGE, _native.OUTPUT_RANGE)
            fold.source.output_scales = scales
        if fold.bias and isinstance(bias := fold.bias.source, Tensor):
            self._replace(bias, bias / scales)
            rescaled.append(bias)
        by_reader = {channels: scales[channels] for channels in fold.readers.values()}
        for reader, channels in self._readers(fold).items():
            reader.input_scales = by_reader[channels]
            if reader.treatment is None:
                rescaled.append(reader)

    def _scales(self, fold: Fold) -> Tensor:
        activity, squares, scales = torch.zeros(3, len(fold.is_free), device=fold.is_free.device)
        is_read, rounds_inputs = torch.zeros_like(fold.is_free), False
        for reader, channels in fold.readers.items():
            if treatment := reader.treatment:
                activity.index_add_(0, channels, self._survey.activity(reader))
                squares.index_add_(0, channels, self._survey.weight_squares(reader))
                is_read[channels] = True
                rounds_inputs |= treatment.input_rounding(1.0) is not None
        is_scaled = is_read & fold.is_free
        if is_scaled.any():
            sums = on_host(activity[is_scaled]), on_host(squares[is_scaled])
            gradients = on_host(self._gradients(fold)[is_scaled]) if rounds_inputs else None
            found = torch.from_numpy(_native.channel_scales(*sums, gradients))
            scales[is_scaled] = found.to(scales.device)
        return torch.where(is_scaled, scales, 1)

    def _gradients(self, fold: Fold) -> Tensor:
        """The squared gradients of its channels. Few tokens reach an expert, so those are zeros."""
        sums = torch.zeros(len(fold.is_free), device=fold.is_free.device)
        if isinstance(fold.source, Tensor) or not fold.source.is_routed:
            by_kind = {reader.kind: channels for reader, channels in fold.readers.items()}
            for kind, channels in by_kind.items():
                if (squares := self._curvature.channel_squares.get(kind)) is not None:
                    sums.index_add_(0, channels, squares)
        return sums

    def _replace(self, vector: Tensor, values: Tensor) -> None:
        """Gives a parameter these values, rounded to the type that it will be stored in."""
        part, stored = self._vectors[vector], on_host(values.clone())
        assert part.treatment is not None
        _native.Layer().add_rescaled(part.rows, part.treatment, stored)
        vector.copy_(torch.from_numpy(stored))
