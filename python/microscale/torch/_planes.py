"""`Planes`: a quantized matrix as plain torch tensors, which operators take on any device."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._C import _DisableFuncTorch
from torch.utils._python_dispatch import _disable_current_modes

from .._tensor import MxTensor, assemble, inner_of


class Planes(NamedTuple):
    """Each row of `elements` and of `scales` is one run of `length` values."""

    elements: Tensor
    scales: Tensor
    #: NVFP4's global scale as a multiplier and a divisor: one pair, or one for each row.
    factors: Tensor
    format: str
    length: int


@dataclass
class _Loan:
    """Keeps the memory of a tensor's planes, so that their addresses stand for it."""

    tensor: MxTensor
    storages: list[Any]


_loans = WeakValueDictionary[tuple[Any, ...], _Loan]()


def _addresses(planes: Planes) -> tuple[Any, ...]:
    places = [(each.data_ptr(), each.shape, each.stride()) for each in planes[:3]]  # type: ignore[attr-defined]
    return *places, planes.format, planes.length


def lend_planes(tensor: MxTensor) -> tuple[Planes, object]:
    """A matrix's planes without a copy. While the second lives, `tensor_of` needs none either."""
    pairs = zip(*inner_of(tensor).factors(), strict=True)
    factors = [[1.0, factor] if divides else [factor, 1.0] for factor, divides in pairs]
    with (
        warnings.catch_warnings(),
        torch.inference_mode(False),
        _DisableFuncTorch(),
        _disable_current_modes(),
    ):
        # No operator writes to them.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        elements, scales = map(torch.from_numpy, [tensor.elements, tensor.scales])
        pairs_of = torch.tensor(factors, dtype=torch.float32, device="cpu")
    planes = Planes(elements, scales, pairs_of, tensor.format, tensor.shape[tensor.axis])
    rows = MxTensor(inner_of(tensor)) if tensor.axis == 1 else tensor.T
    loan = _loans[_addresses(planes)] = _Loan(rows, [elements, scales, pairs_of])
    return planes, loan


def tensor_of(planes: Planes) -> MxTensor:
    """The matrix whose rows these are, in the host's memory."""
    if planes.scales.is_cpu and (loan := _loans.get(_addresses(planes))):
        return loan.tensor
    pairs = planes.factors.tolist()
    divides = [divisor != 1 for _, divisor in pairs]
    factors = [pair[divide] for pair, divide in zip(pairs, divides, strict=True)]
    shape = len(planes.scales), planes.length
    return assemble(planes.format, shape, 1, planes.elements, planes.scales, factors, divides)
