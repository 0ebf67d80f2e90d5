"""A model whose matrices are read only as it multiplies by them, and whose products are watched.

Nothing here knows an architecture. The model runs its own code, and each phase of calibration or
evaluation decides what a product does.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .. import _native
from ._weight import Weight

#: The most weights that are read for one product, and that are solved together.
STREAMED_LEN, SOLVED_LEN = 1 << 22, 1 << 25
_FEW_TOKENS, _CACHED_LEN = 128, 1 << 19


class NonFinite(ValueError, ArithmeticError):
    """A value is NaN or infinite."""


@dataclass(eq=False)
class Part:
    """Rows of a matrix that are stored together. Each is one output channel."""

    #: A `_native.Slice`, or the like for a parameter in memory.
    rows: Any
    treatment: _native.Treatment | None = None
    #: The input channel for each column of the output, if a layout reorders them.
    input_order: Tensor | None = None

    def reordered(self, values: Tensor) -> Tensor:
        return values if self.input_order is None else values[..., self.input_order]

    @property
    def quantizes(self) -> bool:
        return self.treatment is not None and self.treatment.quantizes


@dataclass(eq=False)
class Projection:
    """One matrix of a parameter."""

    parts: Sequence[Part]
    #: The axis of its inputs.
    axis: int
    name: str = ""
    #: Its index in a stack of experts.
    index: int = 0
    #: Whether a MoE router chooses its tokens.
    is_routed: bool = False
    device: torch.device = torch.device("cpu")
    #: Smoothing multiplies its columns by the first, and divides its rows by the second.
    input_scales: Tensor | None = None
    output_scales: Tensor | None = None
    #: The projections that stand for it, if the model multiplies by groups of its rows.
    groups: Sequence[Projection] = ()
    subject: Subject | None = field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        """Its outputs and its inputs."""
        return sum(part.rows.shape[0] for part in self.parts), self.parts[0].rows.shape[1]

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def layer(self) -> str:
        return layer_of(self.name)

    @property
    def kind(self) -> object:
        """What it has in common with the same matrix of all experts in its layer."""
        return (self.layer, re.sub(r"\.\d+\.", ".", self.name)) if self.is_routed else self

    @property
    def treatment(self) -> _native.Treatment | None:
        """That of its first quantized part, which says how its inputs are rounded."""
        return next((part.treatment for part in self.parts if part.quantizes), None)

    def cuts(self, most: int = SOLVED_LEN) -> Iterator[tuple[Part, slice]]:
        """Its parts, cut evenly to at most so many weights, each with its place among the rows."""
        first = 0
        for part in self.parts:
            outputs, inputs = part.rows.shape
            step = math.ceil(outputs / math.ceil(outputs * inputs / most))
            for start in range(0, outputs, step):
                stop = min(start + step, outputs)
                cut = replace(part, rows=part.rows.cut(start, stop))
                yield cut, slice(first + start, first + stop)
            first += outputs

    def pieces(self, most: int = SOLVED_LEN) -> Iterator[tuple[Part, slice, Tensor]]:
        """Its cuts, each with its smoothed weights `[outputs, inputs]`."""
        for part, rows in self.cuts(most):
            weight = torch.as_tensor(part.rows.read(), device=self.device)
            if self.input_scales is not None:
                weight *= self.input_scales
            if self.output_scales is not None:
                weight /= self.output_scales[rows, None]
            yield part, rows, weight

    def read(self) -> Tensor:
        return joined([weight for *_, weight in self.pieces()])

    def apply(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.numel() <= _FEW_TOKENS * x.shape[-1]:
            # Reading takes longer than multiplying, so each piece is used while it is in the cache.
            rows = x.reshape(-1, x.shape[-1]).T
            products = [weight.to(x.dtype) @ rows for *_, weight in self.pieces(_CACHED_LEN)]
            return joined(products).T.contiguous().view(*x.shape[:-1], self.shape[0])
        return joined([x @ weight.to(x.dtype).T for *_, weight in self.pieces(STREAMED_LEN)], -1)

    def multiply(self, x: Tensor, axis: int) -> Tensor:
        assert self.subject is not None
        self.subject.tick()
        products = self.subject.products
        return (products.forward if axis == self.axis else products.backward)(self, x)

    def dense(self, dtype: torch.dtype) -> Tensor:
        weight = self.read() if self.subject is None else self.subject.products.dense(self)
        return (weight if self.axis == 1 else weight.T).to(dtype)


class Experts:
    """A module of fused experts, which transformers' interface for them says how to run."""

    def __init__(self, module: Any, up: str) -> None:
        self.module = module
        self.weights = getattr(module, up), module.down_proj
        self.ups: Sequence[Projection] = self.weights[0].matrices
        self.downs: Sequence[Projection] = self.weights[1].matrices
        self.name, self.layer = self.ups[0].name, self.ups[0].layer
        self.forward = module.forward
        self._up = up

    @staticmethod
    def of(module: Any) -> Experts | None:
        if not hasattr(module, "_apply_gate") or getattr(module, "has_post_expert_norm", False):
            return None
        up = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
        axis = 0 if getattr(module, "is_transposed", False) else 1
        weights = [getattr(module, name, None) for name in [up, "down_proj"]]
        are_stacks = all(
            isinstance(weight, Weight)
            and weight.ndim == 3
            and isinstance(weight.matrices[0], Projection)
            and weight.matrices[0].axis ^ weight.is_transposed == axis
            for weight in weights
        )
        return Experts(module, up) if are_stacks else None

    def activate(self, expert: int, projected: Tensor) -> Tensor:
        """The inputs of an expert's down projection, from the product with its up projection."""
        projected = self.biased(expert, projected, self._up)
        is_gated = self._up == "gate_up_proj"
        return (self.module._apply_gate if is_gated else self.module.act_fn)(projected)

    def biased(self, expert: int, product: Tensor, name: str = "down_proj") -> Tensor:
        has_bias = getattr(self.module, "has_bias", False)
        return product + getattr(self.module, f"{name}_bias")[expert] if has_bias else product


class Products:
    """What the model's products do. These are the plain ones."""

    #: Whether they leave out their values.
    is_dry = False

    def forward(self, projection: Projection, x: Tensor) -> Tensor:
        return projection.apply(x)

    def backward(self, projection: Projection, gradient: Tensor) -> Tensor:
        pieces = projection.pieces()
        terms = (gradient[..., rows] @ weight.to(gradient.dtype) for _, rows, weight in pieces)
        return reduce(torch.add, terms)

    def dense(self, projection: Projection) -> Tensor:
        """The weights, for any use but a product."""
        return projection.read()

    def experts(self, block: Experts, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor | None:
        """The weighted sum of each token's chosen experts, or `None` to leave it to the module."""
        return None


class DryProducts(Products):
    """Zeros in place of every product, to go through the model's code without reading a matrix."""

    is_dry = True

    def forward(self, projection: Projection, x: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:-1], projection.shape[0])

    def dense(self, projection: Projection) -> Tensor:
        return torch.zeros(projection.shape, device=projection.device)

    def experts(self, block: Experts, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor | None:
        return x.new_zeros(x.shape)


class Subject:
    """A model that has projections for its matrices. `undo` takes back what this adds."""

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        self.model = model
        self.products = Products()
        #: Called at every product, and after every layer. Either may raise to cancel.
        self.tick: Callable[[], object] = lambda: None
        self.after_layer: Callable[[], object] = lambda: None
        #: The layer or the parameter that is being worked on, for errors.
        self.place = ""
        self.projections: list[Projection] = []
        for name, weight in model.named_parameters():
            matrices = weight.matrices if isinstance(weight, Weight) else ()
            for index, projection in enumerate(matrices):
                if isinstance(projection, Projection):
                    projection.name, projection.index, projection.subject = name, index, self
                    projection.is_routed = weight.ndim == 3 or ".experts." in f".{name}"
                    projection.device = weight.device
                    self.projections.append(projection)

        names = {projection.layer for projection in self.projections}
        self.layers = {
            name: module
            for name, module in model.named_modules()
            if name in names and name.rpartition(".")[2].isdigit()
        }
        for name, layer in self.layers.items():
            wrap_forward(layer, partial(self._run_layer, name), undo)
        self.experts = [block for module in model.modules() if (block := Experts.of(module))]
        for block in self.experts:
            wrap_forward(block.module, partial(self._run_experts, block), undo)

    @contextmanager
    def using(self, products: Products) -> Iterator[None]:
        before, self.products = self.products, products
        try:
            yield
        finally:
            self.products = before

    def _run_layer(self, name: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        is_dry = self.products.is_dry
        self.place = name
        output = forward(*args, **kwargs)
        if not (is_dry and self.products.is_dry):
            first = next(iter(tree_leaves(output)), None)
            if isinstance(first, Tensor) and first.detach().mul(0).sum().isnan():
                self.place = name
                raise NonFinite("some of its outputs are NaN or infinite")
            self.after_layer()
        self.place = ""
        return output

    def _run_experts(self, block: Experts, forward: Any, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        is_usual = len(given) == 3 and all(tensor.ndim == 2 for tensor in given)
        output = self.products.experts(block, *given) if is_usual else None
        return forward(*args, **kwargs) if output is None else output


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], undo: ExitStack) -> None:
    """Has `wrapper` called in place of the module's `forward`, which it is given first."""
    if "forward" in vars(module):
        undo.callback(setattr, module, "forward", module.forward)
    else:
        undo.callback(delattr, module, "forward")
    module.forward = partial(wrapper, module.forward)


def layer_of(name: str) -> str:
    """The numbered block that a parameter is in, such as `model.layers.3`, or else its module."""
    numbered = re.match(r"(.*?\.)??\d+(?=\.)", name)
    return numbered[0] if numbered else name.rpartition(".")[0]


def joined(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), axis)


def rows_of(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1]).float()


def times(left: Tensor, right: Tensor) -> Tensor:
    """A product over many tokens, in bf16 on the processors where the library's own are."""
    if _native.HAS_FAST_BF16 and left.is_cpu:
        return (left.bfloat16() @ right.bfloat16()).to(left.dtype)
    return left @ right.to(left.dtype)


def on_host(values: Tensor) -> Any:
    """An array for the native module, which may share the tensor's memory."""
    # Pinned memory is reused, and a GPU copies to and from it several times as fast.
    if values.is_cuda:
        pinned = torch.empty(values.shape, dtype=torch.float32, device="cpu", pin_memory=True)
        return pinned.copy_(values.detach()).numpy()
    return values.detach().to("cpu", torch.float32).contiguous().numpy()


def rounded(x: Tensor, rounder: _native.Rounder | None) -> Tensor:
    """A layer's inputs as an engine rounds them."""
    if rounder is None or x.numel() == 0:
        return x
    # numpy would pin the memory of the inputs, which could then not be paged out.
    rows = rounder.round(on_host(x.reshape(-1, x.shape[-1]).to("cpu", copy=True)))
    return torch.from_numpy(rows).to(x, copy=True).view(x.shape)
