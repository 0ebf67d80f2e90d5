"""`Weight`, a tensor subclass that intercepts matrix products, for `pack` and for calibration.

Models multiply by their weights in many ways: in `nn.Linear`, by `@`, by `addmm`, or with one
expert of a stack. All of them come down to a few of ATen's operators, on a few kinds of view.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

_FROZEN = "a packed weight cannot be changed; microscale.torch.unpack makes it dense"


class Matrix(Protocol):
    def multiply(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        """Contracts its `axis` with the last axis of `x`."""

    def dense(self, dtype: torch.dtype) -> torch.Tensor: ...


class Weight(torch.Tensor):
    """A matrix, or a stack of them. Any operator but those here gets its dense values."""

    matrices: tuple[Any, ...]
    #: Whether the last two axes are those of the matrices, swapped.
    is_transposed: bool
    #: The weight whose `data` this is.
    owner: Weight | None = None
    #: Each may give `NotImplemented`.
    handlers: ClassVar[dict[Any, Callable[..., Any]]]

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(
        cls,
        matrices: Sequence[Matrix],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        is_transposed: bool = False,
    ) -> Weight:
        weight: Weight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.matrices, weight.is_transposed = tuple(matrices), is_transposed
        return weight

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode, operators such as `linear` arrive whole.
        for handler in [cls.handlers.get(operator), operator.decompose]:
            result = NotImplemented if handler is None else handler(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if any(isinstance(target, Weight) for target in _written(operator, args, kwargs)):
            raise RuntimeError(_FROZEN)
        args, kwargs = tree_map_only(Weight, Weight.dense, (args, kwargs))
        return operator(*args, **kwargs)

    def __setitem__(self, index: object, value: object) -> None:
        raise RuntimeError(_FROZEN)

    @property
    def data(self) -> torch.Tensor:
        view: Weight = self.detach()
        view.owner = self
        return view

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        """`nn.Module.to` may change a dtype this way."""
        if not isinstance(other, Weight):
            return self.become(other)
        torch.Tensor.data.__set__(self, other)
        self.matrices, self.is_transposed = other.matrices, other.is_transposed

    def become(self, values: torch.Tensor) -> None:
        raise RuntimeError(_FROZEN)

    def share_memory_(self) -> Weight:
        """It never changes, so a copy in another process is as good."""
        return self

    def dense(self) -> torch.Tensor:
        each = [matrix.dense(self.dtype) for matrix in self.matrices]
        values = each[0] if len(each) == 1 else torch.stack(each)
        return (values.mT if self.is_transposed else values).reshape(self.shape)

    def after(self, x: torch.Tensor, index: int = 0) -> torch.Tensor:
        """`x` times one of its matrices."""
        product: torch.Tensor = self.matrices[index].multiply(x, axis=int(self.is_transposed))
        return product

    def derived(self, **changes: Any) -> Weight:
        fields = {"matrices": self.matrices, "shape": self.shape, "dtype": self.dtype}
        fields |= {"device": self.device, "is_transposed": self.is_transposed}
        # A view must be the same kind of tensor as its base.
        with torch.inference_mode(self.is_inference()):
            return type(self)(**fields | changes)


def _written(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    declared = operator._schema.arguments
    given = dict(zip((arg.name for arg in declared), args, strict=False)) | kwargs
    names = [arg.name for arg in declared if arg.alias_info and arg.alias_info.is_write]
    return list(tree_leaves([given.get(name) for name in names]))


def _same(weight: Weight, **options: Any) -> Weight:
    return weight.derived()


def _to_copy(weight: Weight, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    dtype = dtype or weight.dtype
    stays = device in (None, weight.device) and dtype.is_floating_point and dtype.itemsize > 1
    return weight.derived(dtype=dtype) if stays else NotImplemented


def _transpose(weight: Weight, first: int = 0, second: int = 1) -> Any:
    if {first % weight.ndim, second % weight.ndim} != {weight.ndim - 2, weight.ndim - 1}:
        return NotImplemented
    *leading, rows, columns = weight.shape
    return weight.derived(shape=[*leading, columns, rows], is_transposed=not weight.is_transposed)


def _permute(weight: Weight, order: list[int]) -> Any:
    moved = [axis for axis, other in enumerate(order) if axis != other % weight.ndim]
    return _transpose(weight, *moved) if len(moved) == 2 else NotImplemented


def _select(weight: Weight, axis: int, index: int) -> Any:
    if weight.ndim != 3 or axis not in (0, -3):
        return NotImplemented
    return weight.derived(matrices=[weight.matrices[index]], shape=weight.shape[1:])


def _view(weight: Weight, shape: list[int], **options: Any) -> Any:
    """Also `expand`. Only the axes before the matrices may change."""
    count = math.prod(shape[:-2])
    if (
        tuple(shape[-2:]) != weight.shape[-2:]
        or count < 1
        or len(weight.matrices) not in (1, count)
    ):
        return NotImplemented
    return weight.derived(matrices=weight.matrices * (count // len(weight.matrices)), shape=shape)


def _mm(left: Any, right: Any) -> Any:
    if isinstance(left, Weight):
        return (
            NotImplemented
            if isinstance(right, Weight)
            else _transpose(left).after(right.T).T.contiguous()
        )
    return right.after(left)


def _addmm(bias: Any, left: Any, right: Any, **factors: Any) -> Any:
    if factors or isinstance(bias, Weight) or isinstance(left, Weight):
        return NotImplemented
    return right.after(left).add_(bias)


def _bmm(left: Any, right: Any) -> Any:
    if isinstance(left, Weight):
        if isinstance(right, Weight):
            return NotImplemented
        return _bmm(right.mT, _transpose(left, 1, 2)).mT.contiguous()
    if all(matrix is right.matrices[0] for matrix in right.matrices):
        return right.after(left)
    return torch.stack([right.after(x, index) for index, x in enumerate(left)])


Weight.handlers = {
    aten.alias.default: _same,
    aten.clone.default: _same,
    aten.detach.default: _same,
    aten._to_copy.default: _to_copy,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.select.int: _select,
    aten.expand.default: _view,
    aten.view.default: _view,
    aten._unsafe_view.default: _view,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
}
