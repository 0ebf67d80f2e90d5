"""Finding where smoothing scales can be folded, by following channels through one dry run.

A norm's weight or a projection's row can be divided by a scale if all that it reaches is linear in
it, and ends in columns of projections, which are multiplied by the same. So each tensor that comes
of such a source is tagged with the source's channel for each of its values. The few functions known
to be linear pass tags on, and any other blocks the channels that it is given.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ._projections import DryProducts, Experts, Projection, Subject
from ._weight import Weight

PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "addmm"}
#: Functions that read no value.
QUERIES = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "__len__"}
_CASTS = {"to", "float", "type", "type_as", "contiguous", "clone", "detach", "dropout"}
_MOVES = {
    "__get__", "__getitem__", "chunk", "expand", "flatten", "narrow", "permute", "reshape", "split",
    "repeat_interleave", "squeeze", "transpose", "unbind", "unflatten", "unsqueeze", "view",
}  # fmt: skip


@dataclass(eq=False)
class Fold:
    """A source of channels, and the projections that read them."""

    #: A norm's weight, or a projection.
    source: Tensor | Projection
    #: For each channel, whether all that it reaches is linear in it.
    is_free: Tensor
    #: For each projection that reads it, the source's channel for each input.
    readers: dict[Projection, Tensor] = field(default_factory=dict)
    bias: Fold | None = None
    #: How often a norm's weight or a bias has been applied.
    uses: int = 0
    #: What is added to a norm's weight before it multiplies, as Gemma's 1.
    offsets: set[float] = field(default_factory=set)


@dataclass(frozen=True)
class _Tag:
    fold: Fold
    channels: Tensor
    #: For a norm's weight that has multiplied nothing yet, what has been added to it.
    offset: float | None = None

    def block(self) -> None:
        self.fold.is_free[self.channels.flatten()] = False


class Wiring(DryProducts, TorchFunctionMode):
    """What a run of the model has shown. `vectors` are the parameters that could be rescaled."""

    def __init__(self, subject: Subject, vectors: Iterable[Tensor], run: Callable[[], Any]) -> None:
        super().__init__()
        #: How often each projection has multiplied.
        self.calls: Counter[Projection] = Counter()
        #: The experts that a token passes through, in each block that has run.
        self.top_k: dict[Experts, int] = {}
        #: Every tensor that a function has been given.
        self.used = WeakIdKeyDictionary()
        self._subject = subject
        self._opaque: set[Projection] = set()
        self._latest: list[Projection] = []
        self._folds: list[Fold] = []
        self._tags = WeakIdKeyDictionary()
        for vector in vectors:
            self._source(vector, vector, offset=0.0)
        with subject.using(self), self, torch.no_grad():
            self.output = run()

    def folds(self) -> list[Fold]:
        """Those within one layer. For a block of experts, they name only the first."""
        stand_ins = {p for block in self.top_k for p in [*block.ups, *block.downs]}
        idle = [p for p in self._subject.projections if p not in self.calls and p not in stand_ins]
        # A projection that has not run might read any tensor of its layer.
        unknown = {projection.layer for projection in idle}

        def is_safe(fold: Fold) -> bool:
            is_norm = isinstance(fold.source, Tensor)
            projections: list[Any] = [*fold.readers, *([] if is_norm else [fold.source])]
            layers = {projection.layer for projection in projections}
            return (
                bool(fold.readers)
                and len(layers) == 1
                and layers <= self._subject.layers.keys() - unknown
                and all(self.calls[p] == 1 and p not in self._opaque for p in projections)
                and len(fold.offsets) == is_norm
                and not any(other.bias is fold for other in self._folds)
                and (
                    fold.bias is None
                    or fold.uses <= fold.bias.uses == 1
                    and bool(fold.bias.is_free.all())
                )
            )

        return [fold for fold in self._folds if is_safe(fold)]

    def forward(self, projection: Projection, x: Tensor) -> Tensor:
        self.calls[projection] += 1
        self._latest.append(projection)
        return super().forward(projection, x)

    def backward(self, projection: Projection, gradient: Tensor) -> Tensor:
        return gradient @ self.dense(projection)

    def dense(self, projection: Projection) -> Tensor:
        self._opaque.add(projection)
        return super().dense(projection)

    def experts(self, block: Experts, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor | None:
        self.top_k[block] = chosen.shape[1]
        is_transposed = getattr(block.module, "is_transposed", False)
        up, down = (stack[0] if is_transposed else stack[0].T for stack in block.weights)
        # Scaling and summing blocks whatever the routing and the outputs come of.
        return (block.activate(0, x @ up) @ down).sum() + weights.sum() + x.new_zeros(x.shape)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, self._latest = kwargs or {}, []
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        is_query = name == "__get__" and not isinstance(result, Tensor)
        if is_query or name in QUERIES or name in ("new_zeros", "new_empty"):
            return result
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self.used.update(dict.fromkeys(tensors))
        tags = [self._tags[tensor] for tensor in tensors if tensor in self._tags]
        if self._latest:
            followed = self._product(name, args, kwargs, result)
        else:
            followed = self._follow(function, name, args, kwargs, result) if tags else []
        for tag in tags:
            # A tensor that is given twice is followed only once.
            if any(tag is other for other in followed):
                followed = [other for other in followed if other is not tag]
            else:
                tag.block()
        return result

    def _source(self, source: Any, values: Tensor, offset: float | None = None) -> Fold:
        len_ = values.shape[-1]
        fold = Fold(source, torch.ones(len_, dtype=torch.bool, device=values.device))
        channels = torch.arange(len_, device=values.device).expand(values.shape)
        self._tags[values] = _Tag(fold, channels, offset)
        self._folds.append(fold)
        return fold

    def _tag_of(self, value: Any) -> _Tag | None:
        tag: _Tag | None = self._tags.get(value) if isinstance(value, Tensor) else None
        return tag if tag and tag.fold.is_free[tag.channels].any() else None

    def _product(self, name: str, args: Any, kwargs: Any, result: Any) -> list[_Tag]:
        x = args[int(name == "addmm")] if args else None
        if name not in PRODUCTS or len(self._latest) > 1 or x is None or isinstance(x, Weight):
            self._opaque.update(self._latest)
            return []
        projection, followed = self._latest[0], []
        fold = self._source(projection, result)
        bias = self._tag_of(args[0] if name == "addmm" else _argument(args, kwargs, 2, "bias"))
        if bias and bias.offset == 0:
            fold.bias = bias.fold
            bias.fold.uses += 1
            followed.append(bias)
        elif name == "addmm" or _argument(args, kwargs, 2, "bias") is not None:
            fold.is_free[:] = False
        if (
            (tag := self._tag_of(x))
            and tag.offset is None
            and _has_rows_of(tag.channels, tag.channels)
        ):
            tag.fold.readers[projection] = tag.channels.reshape(-1, x.shape[-1])[0]
            followed.append(tag)
        return followed

    def _follow(self, function: Any, name: str, args: Any, kwargs: Any, result: Any) -> list[_Tag]:
        """Tags the result if the function is linear in a tagged argument, and gives those tags."""
        first = self._tag_of(args[0]) if args else None
        if first and name in _CASTS and isinstance(result, Tensor) and result.is_floating_point():
            self._tags[result] = first
            return [first]
        if first and name in _MOVES and all(r.dtype == args[0].dtype for r in tree_leaves(result)):
            move = Tensor.reshape if name == "view" else function
            moved = move(first.channels, *args[1:], **kwargs)
            # Other tokens may give other indices, so those may only choose among tokens.
            is_indexed = any(isinstance(leaf, Tensor) for leaf in tree_leaves(args[1:]))
            if is_indexed and not _has_rows_of(first.channels, moved):
                return []
            for values, channels in zip(tree_leaves(result), tree_leaves(moved), strict=True):
                self._tags[values] = replace(first, channels=channels)
            return [first]
        if name in ("add", "__radd__") and first and first.offset is not None and not kwargs:
            if isinstance(args[1], int | float):
                self._tags[result] = replace(first, offset=first.offset + args[1])
                return [first]
        elif name in ("mul", "__rmul__") and len(args) == 2 and not kwargs:
            factors = [tag for tag in [self._tag_of(args[1]), first] if tag]
            # A norm's weight goes before what it multiplies.
            factors.sort(key=lambda tag: tag.offset is None)
            return [self._multiply(tag, result) for tag in factors[:1]]
        elif name in ("layer_norm", "rms_norm"):
            return self._normalize(name, args, kwargs, result)
        elif name in ("scaled_dot_product_attention", "matmul", "__matmul__") and result.ndim == 4:
            return self._attend(
                _argument(args, kwargs, 2 if "scaled" in name else 1, "value"), result
            )
        return []

    def _multiply(self, tag: _Tag, result: Tensor) -> _Tag:
        if tag.offset is not None:
            tag.fold.offsets.add(tag.offset)
            tag.fold.uses += 1
        self._tags[result] = _Tag(tag.fold, tag.channels.expand(result.shape))
        return tag

    def _normalize(self, name: str, args: Any, kwargs: Any, result: Tensor) -> list[_Tag]:
        weight = self._tag_of(_argument(args, kwargs, 2, "weight"))
        added = _argument(args, kwargs, 3, "bias") if name == "layer_norm" else None
        bias = self._tag_of(added)
        if not weight or added is not None and not (bias and bias.offset == 0):
            return []
        if bias:
            weight.fold.bias = bias.fold
            bias.fold.uses += 1
        return [self._multiply(weight, result), *([bias] if bias else [])]

    def _attend(self, values: Any, result: Tensor) -> list[_Tag]:
        """Attention mixes the values of tokens, but not those of channels."""
        tag = self._tag_of(values)
        if not tag or values.ndim != 4 or (tag.channels != tag.channels[:, :, :1]).any():
            return []
        channels = tag.channels[:, :, :1].repeat_interleave(result.shape[1] // values.shape[1], 1)
        self._tags[result] = _Tag(tag.fold, channels.expand(result.shape))
        return [tag]


def _has_rows_of(channels: Tensor, other: Any) -> bool:
    """Whether all tokens of both have the same channels, in the same order."""
    if (
        not isinstance(other, Tensor)
        or other.shape[-1:] != channels.shape[-1:]
        or not other.numel()
    ):
        return False
    first = channels.reshape(-1, channels.shape[-1])[0]
    return bool((channels == first).all() and (other == first).all())


def _argument(args: Any, kwargs: dict[str, Any], position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(name)
