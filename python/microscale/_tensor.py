"""`MxTensor`, the quantized tensor: its codes and scales, dequantizing, and matrix products."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import Array, Dtype, as_dtype, is_torch, lend, like, name_of


class MxTensor:
    """A tensor in any format, with its elements and its scales in two planes. It never changes.

    Blocks run along `axis`, which is stored innermost; the other axes keep their order. A row is
    one run along it, and its last block is padded with zeros. `quantize`, `Checkpoint.tensor`,
    `from_planes` and `from_torchao` make one.

    >>> experts = ms.quantize(np.ones((4, 8, 40)), "mxfp4")
    >>> experts
    MxTensor(format='mxfp4', shape=(4, 8, 40), axis=2, nbytes=1088)
    >>> experts.elements.shape, experts.scales.shape, experts[3].T.shape
    ((4, 8, 32), (4, 8, 2), (40, 8))
    """

    __slots__ = ("__weakref__", "_inner", "_lent", "input_amax")
    __module__ = "microscale"

    def __init__(self, inner: _native.Tensor) -> None:
        if not isinstance(inner, _native.Tensor):
            raise TypeError("an MxTensor is made by quantize() or MxTensor.from_planes()")
        self._inner = inner
        #: Its planes as torch tensors, once an operator has needed those.
        self._lent: Any = None
        #: The largest input of its layer, if `microscale.torch.calibrate` has measured that.
        self.input_amax: float | None = None

    @staticmethod
    def from_planes(
        format: str,
        shape: Sequence[int],
        elements: Array,
        scales: Array,
        *,
        axis: int = -1,
        factors: float | Sequence[float] | np.ndarray = 1.0,
    ) -> MxTensor:
        """Copies `uint8` planes, which may have any shape but are in stored order.

        >>> elements, scales = np.full(16, 0xF2, np.uint8), np.uint8([128])
        >>> ms.MxTensor.from_planes("mxfp4", [32], elements, scales).dequantize()[:2].tolist()
        [2.0, -12.0]
        """
        if not -len(shape) <= axis < len(shape) or min(shape) < 0:
            raise ValueError(f"{tuple(shape)} is not a shape with an axis {axis}")
        multipliers = np.ravel(factors).tolist()
        divides = [False] * len(multipliers)
        return assemble(format, shape, axis % len(shape), elements, scales, multipliers, divides)

    @staticmethod
    def from_torchao(tensor: Any) -> MxTensor:
        """The same codes and scales as torchao's `MXTensor` or `NVFP4Tensor`."""
        from .torch._torchao import from_torchao

        return from_torchao(tensor)

    def to_torchao(self, dtype: Dtype = "bfloat16") -> Any:
        """The same codes and scales as torchao's `MXTensor` or `NVFP4Tensor`, posing as `dtype`.

        >>> packed = ms.quantize(torch.randn(4, 64), "nvfp4")
        >>> ms.MxTensor.from_torchao(packed.to_torchao()) == packed
        True
        """
        from .torch._torchao import to_torchao

        return to_torchao(self, name_of(dtype))

    @property
    def format(self) -> str:
        """The name of its format, such as `"mxfp8-e4m3"`."""
        return self._inner.format

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape, without padding."""
        return tuple(self._inner.shape)

    @property
    def ndim(self) -> int:
        return len(self._inner.shape)

    @property
    def axis(self) -> int:
        """The axis that blocks run along."""
        return self._inner.axis

    @property
    def elements(self) -> NDArray[np.uint8]:
        """A read-only view of the packed codes. Each row is one bit stream, low bits first."""
        return self._inner.elements().reshape(*self._other_lens(), self._inner.row_sizes[0])

    @property
    def scales(self) -> NDArray[np.uint8]:
        """A read-only view of the scale codes, one for each block of each row."""
        return self._inner.scales().reshape(*self._other_lens(), self._inner.row_sizes[1])

    @property
    def factors(self) -> NDArray[np.float32]:
        """NVFP4's global scale, as a multiplier: one number, or one for each `self[index]`."""
        stored, divides = self._inner.factors()
        factors = np.array(stored, np.float32)
        return np.reciprocal(factors, out=factors, where=divides)

    @property
    def nbytes(self) -> int:
        """The size of both planes."""
        return self.elements.size + self.scales.size

    @property
    def T(self) -> MxTensor:
        """The same data with the last two axes swapped, one of which must be `axis`."""
        return MxTensor(self._inner.transposed())

    def dequantize(self, dtype: Dtype = np.float32) -> Any:
        """The values, each rounded once: a torch tensor if `dtype` is torch's, else a numpy array.

        >>> ms.quantize([0.7, 3.0]).dequantize(torch.bfloat16)
        tensor([0.5000, 3.0000], dtype=torch.bfloat16)
        """
        return as_dtype(self._inner.dequantize(name_of(dtype)), dtype)

    def linear(self, x: Array | MxTensor) -> Any:
        """A linear layer without bias, straight from this matrix's quantized weights.

        It contracts `axis` with the last axis of `x`, in `float32`, with the same bits on any
        processor and in any batch. The result has the kind, dtype and device of `x`. For a
        quantized vector or matrix, it is a numpy array; MXINT8 is the fastest. A product with a
        torch tensor runs on torch's own threads, where those are OpenMP's.

        >>> weights = ms.quantize(np.full((3, 64), 1.5))
        >>> weights.linear(torch.ones(2, 5, 64)).shape
        torch.Size([2, 5, 3])
        >>> weights.linear(ms.quantize(np.full(64, 0.25), "mxint8"))
        array([24., 24., 24.], dtype=float32)
        """
        if isinstance(x, MxTensor):
            return self._inner.linear_mx(x._inner)
        if not is_torch(x):
            return like(x, self._inner.linear(lend(x), None))
        from .torch import _operators

        return _operators.product(x, self)

    def dot(self, other: MxTensor) -> float:
        """The standard's dot product of two vectors, whose formats may differ."""
        return self._inner.dot(inner_of(other))

    def __getitem__(self, index: SupportsIndex | slice) -> MxTensor:
        """An index or a range of the first axis that is not `axis`, without a copy."""
        if self.ndim < 2:
            raise IndexError(
                "a quantized vector cannot be indexed: its only axis is the block axis"
            )
        count = self._other_lens()[0]
        if isinstance(index, slice):
            return MxTensor(self._inner.slice_outer(*ends_of(index, count)))
        if not -count <= operator.index(index) < count:
            raise IndexError(f"index {index} is out of range for {self}")
        return MxTensor(self._inner.index_outer(operator.index(index) % count))

    def __array__(self, dtype: Dtype = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an MxTensor has no values until they are decoded into a copy")
        values: np.ndarray = self.dequantize()
        return values.astype(dtype or np.float32, copy=False)

    def __eq__(self, other: object) -> bool:
        return self._inner == other._inner if isinstance(other, MxTensor) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.format, self.shape, self.axis))

    def __reduce__(self) -> tuple[Any, ...]:
        layout = self.format, self.shape, self.axis
        arguments = *layout, self.elements, self.scales, *self._inner.factors()
        return assemble, arguments, (None, {"input_amax": self.input_amax})

    def __repr__(self) -> str:
        layout = f"format={self.format!r}, shape={self.shape}, axis={self.axis}"
        return f"MxTensor({layout}, nbytes={self.nbytes})"

    def _other_lens(self) -> tuple[int, ...]:
        return self.shape[: self.axis] + self.shape[self.axis + 1 :]


def assemble(
    format: str,
    shape: Sequence[int],
    axis: int,
    elements: Array,
    scales: Array,
    factors: list[float],
    divides: list[bool],
) -> MxTensor:
    """Pickles name this function, so its place and its arguments must stay."""
    stored_shape = [*shape[:axis], *shape[axis + 1 :], shape[axis]]
    planes = [lend(elements), lend(scales)]
    return MxTensor(_native.Tensor(format, stored_shape, axis, planes, factors, divides))


def inner_of(tensor: MxTensor) -> _native.Tensor:
    if not isinstance(tensor, MxTensor):
        raise TypeError(f"expected an MxTensor, not {type(tensor).__name__}")
    return tensor._inner


def ends_of(part: slice, count: int) -> tuple[int, int]:
    if not isinstance(part, slice):
        raise TypeError(f"expected a slice, not {type(part).__name__}")
    start, stop, step = part.indices(count)
    if step != 1:
        raise IndexError("a slice of quantized rows takes no step")
    return start, max(start, stop)
