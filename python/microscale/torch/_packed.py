"""`PackedWeight`, a frozen parameter that stays quantized on any device, and `PackedLinear`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar
from weakref import WeakSet

import torch
from torch import Tensor, nn

from .._rows import Rows
from .._tensor import MxTensor
from . import _operators
from ._inputs import Inputs
from ._planes import Planes, lend_planes, tensor_of
from ._weight import Weight, aten


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """Rows of weights, each of which runs along the matrix's `axis`."""

    #: Dense rows are those of a scheme that is decoded, such as FP8, but whose inputs are rounded.
    rows: Planes | Tensor
    axis: int
    inputs: Inputs | None = None
    loan: Any = field(default=None, repr=False)

    @staticmethod
    def of(tensor: MxTensor, inputs: Inputs | None = None) -> PackedMatrix:
        planes, loan = lend_planes(tensor)
        return PackedMatrix(planes, tensor.axis, inputs, loan)

    @property
    def tensor(self) -> MxTensor:
        assert isinstance(self.rows, Planes)
        rows = self.loan.tensor if self.loan else tensor_of(self.rows)
        return rows if self.axis == 1 else rows.T

    @property
    def parts(self) -> Sequence[Tensor]:
        return self.rows[:3] if isinstance(self.rows, Planes) else [self.rows]  # type: ignore[return-value]

    def with_parts(self, parts: Sequence[Tensor]) -> PackedMatrix:
        rows = Planes._make([*parts, *self.rows[3:]]) if isinstance(self.rows, Planes) else parts[0]
        return PackedMatrix(rows, self.axis, self.inputs)

    def to(self, device: torch.device) -> PackedMatrix:
        if device.type == "cpu" and isinstance(self.rows, Planes):
            return PackedMatrix.of(self.tensor, self.inputs)
        return self.with_parts([part.to(device) for part in self.parts])

    def multiply(self, x: Tensor, axis: int) -> Tensor:
        if axis != self.axis:
            return x @ self._dense_rows(x.dtype)
        x = self.inputs.round(x) if self.inputs else x
        if not isinstance(self.rows, Planes):
            return x @ self._dense_rows(x.dtype).T
        if self.loan and _operators.is_eager(x):
            return _operators.product_on_host(x, self.loan.tensor)
        return _operators.linear(x, *self.rows)

    def dense(self, dtype: torch.dtype) -> Tensor:
        return self._dense_rows(dtype) if self.axis == 1 else self._dense_rows(dtype).T

    def _dense_rows(self, dtype: torch.dtype) -> Tensor:
        if isinstance(self.rows, Planes):
            decoded: Tensor = _operators.dequantize(*self.rows, dtype)
            return decoded
        return self.rows.to(dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.loan:
            return PackedMatrix.of, (self.tensor, self.inputs)
        return PackedMatrix, (self.rows, self.axis, self.inputs)


class PackedWeight(Weight):
    """A quantized weight. It stays so as an embedding, and while transformers fuses experts."""

    @staticmethod
    def of(matrices: Sequence[PackedMatrix], shape: Sequence[int], dtype: torch.dtype) -> Weight:
        return PackedWeight(matrices, shape, dtype, matrices[0].parts[0].device)

    def oriented(self) -> list[PackedMatrix]:
        """Its matrices, with their axes as it has them."""
        flip = int(self.is_transposed)
        return [replace(each, axis=each.axis ^ flip) if flip else each for each in self.matrices]

    def tensors(self) -> list[MxTensor]:
        """None if it has been decoded."""
        return [each.tensor for each in self.oriented() if isinstance(each.rows, Planes)]

    def untyped_storage(self) -> torch.UntypedStorage:
        storage = super().untyped_storage()
        storage.data_ptr = _refuse_saving
        return storage

    # peft merges an adapter by writing to `data`, which leaves a dense weight.

    def __iadd__(self, other: Any) -> Any:
        return (
            super().__iadd__(other)
            if isinstance(self, nn.Parameter)
            else (self + other).to(self.dtype)
        )

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        if self.owner is None or isinstance(other, Weight):
            return super().copy_(other, non_blocking)
        self.owner.become(self.dense().contiguous().copy_(other))
        return self.owner.data

    def become(self, values: Tensor) -> None:
        if not isinstance(self, nn.Parameter):
            return super().become(values)
        torch.utils.swap_tensors(self, nn.Parameter(values, requires_grad=False))
        for layer in [
            layer for layer in PackedLinear.all if layer._parameters.get("weight") is self
        ]:
            layer.weight = self

    # A trace sees the planes, and the operators on them.

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("part_"):
            raise AttributeError(name)
        matrix, part = map(int, name.split("_")[1:])
        return self.matrices[matrix].parts[part]

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        counts = enumerate(len(matrix.parts) for matrix in self.matrices)
        names = [f"part_{matrix}_{part}" for matrix, count in counts for part in range(count)]
        forms = [(m.axis, m.inputs, m.rows[3:] if len(m.parts) > 1 else ()) for m in self.matrices]
        return names, (tuple(forms), self.dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: Any, shape: Any, _: Any) -> Weight:
        (forms, dtype, is_transposed), matrices = context, []
        for index, (axis, inputs, form) in enumerate(forms):
            own = [parts[f"part_{index}_{part}"] for part in range(3 if form else 1)]
            matrices.append(PackedMatrix(Planes(*own, *form) if form else own[0], axis, inputs))
        return PackedWeight(matrices, shape, dtype, own[0].device, is_transposed)


def _refuse_saving() -> int:
    raise RuntimeError("a packed weight has no dense storage; microscale.torch.save writes it")


def _to_copy(weight: PackedWeight, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    if device not in (None, weight.device):
        matrices = [matrix.to(device) for matrix in weight.matrices]
        weight = weight.derived(matrices=matrices, device=matrices[0].parts[0].device)
    dtype = dtype or weight.dtype
    is_wide = dtype.is_floating_point and dtype.itemsize > 1
    return weight.derived(dtype=dtype) if is_wide else weight.dense().to(dtype)


def _copy(weight: Any, other: Any, *options: Any) -> Any:
    """`load_state_dict` does this."""
    if not (
        isinstance(weight, PackedWeight)
        and isinstance(other, PackedWeight)
        and weight.shape == other.shape
    ):
        return NotImplemented
    weight.matrices, weight.is_transposed = (
        _to_copy(other, None, weight.device).matrices,
        other.is_transposed,
    )
    return weight


def _embedding(weight: PackedWeight, tokens: Tensor, *options: Any) -> Any:
    (table,) = weight.oriented()
    if table.axis != 1 or not isinstance(table.rows, Planes):
        return NotImplemented
    elements, scales, factors = table.parts
    taken = [part.index_select(0, tokens.flatten()) for part in [elements, scales]]
    factors = factors if len(factors) == 1 else factors[tokens.flatten()]
    rows = table.with_parts([*taken, factors]).rows
    return _operators.dequantize(*rows, weight.dtype).view(*tokens.shape, weight.shape[1])


def _stack(weights: list[Any], axis: int = 0) -> Any:
    first = weights[0]
    if axis != 0 or not all(
        isinstance(weight, PackedWeight) and weight.shape == first.shape[-2:] for weight in weights
    ):
        return NotImplemented
    matrices = [weight.oriented()[0] for weight in weights]
    return PackedWeight.of(matrices, [len(weights), *first.shape], first.dtype)


def _cat(weights: list[Any], axis: int = 0) -> Any:
    """Matrices side by side along their outputs keep their rows."""
    first = weights[0]
    if not all(isinstance(w, PackedWeight) and w.shape[:-2] == first.shape[:-2] for w in weights):
        return NotImplemented
    shape, outputs = list(first.shape), axis % first.ndim - (first.ndim - 2)
    shape[axis] = sum(weight.shape[axis] for weight in weights)
    joined = []
    for parts in zip(*(weight.oriented() for weight in weights), strict=True):
        forms = {(part.axis, part.rows[3:] if len(part.parts) > 1 else ()) for part in parts}
        if len(forms) > 1 or parts[0].axis != 1 - outputs:
            return NotImplemented
        # Engines take the largest static scale of the layers that they fuse.
        inputs = max((part.inputs for part in parts), key=lambda each: each and each.scale or 0)
        if isinstance(parts[0].rows, Planes):
            tensor = Rows.of([part.tensor for part in parts]).as_tensor(shape[-2:], parts[0].axis)
            joined.append(PackedMatrix.of(tensor, inputs).to(first.device))
        else:
            joined.append(
                PackedMatrix(torch.cat([part.rows for part in parts]), parts[0].axis, inputs)
            )
    return PackedWeight.of(joined, shape, first.dtype)


PackedWeight.handlers = Weight.handlers | {
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy,
    aten.embedding.default: _embedding,
    aten.stack.default: _stack,
    aten.cat.default: _cat,
}


class PackedLinear(nn.Linear):
    """What `pack` and `load` make of an `nn.Linear`.

    Its `weight` poses as a frozen tensor, and any use but a product gets a decoded copy, as a
    slice does. Gradients reach the layer's inputs and its bias. Given a dense weight, it is an
    `nn.Linear` again.
    """

    #: By which a weight that has become dense finds its layer.
    all: ClassVar[WeakSet[PackedLinear]] = WeakSet()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.all.add(self)

    @property
    def packed(self) -> MxTensor:
        """The weight, of shape `[out_features, in_features]`."""
        tensor: MxTensor = self.weight.tensors()[0]
        return tensor

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        is_direct = _operators.is_untraced(input) and not torch.is_autocast_enabled(
            input.device.type
        )
        if not is_direct or not isinstance(weight, PackedWeight):
            return super().forward(input)
        # Going by way of torch's dispatcher would take as long as the product.
        output = weight.matrices[0].multiply(input, 1 - weight.is_transposed)
        return output if self.bias is None else output + self.bias

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "weight" and not isinstance(value, PackedWeight):
            self.__class__ = nn.Linear

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.weight.matrices[0].rows.format}"
