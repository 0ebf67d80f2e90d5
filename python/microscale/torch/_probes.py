"""Stand-ins for the weights being calibrated, which capture each layer's inputs for the solver."""

import threading
from dataclasses import dataclass

import torch

from .._quantizing import quantize
from .._rows import Rows
from .._tensor import MxTensor
from ._modules import Choice
from ._passes import Pass, Visit
from ._statistics import LayerSolver, Sample
from ._weight import Weight

#: NVFP4's global scale leaves this room above the largest weight, which fitting may exceed.
_HEADROOM = 2.0


@dataclass(eq=False)
class Probe:
    """One matrix of a parameter, which holds the passes that reach it until it is solved."""

    choice: Choice
    original: torch.Tensor
    #: The axis of its inputs.
    axis: int
    #: Whether a MoE router chooses its tokens, and so may choose others in the original.
    is_routed: bool
    #: Of passes that are held at different matrices, those at the least are behind.
    rank: tuple[int, ...]
    solved: MxTensor | None = None
    #: The values of the solution, while the passes that were held go on.
    decoded: torch.Tensor | None = None

    def multiply(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        current = threading.current_thread()
        if not isinstance(current, Pass):
            return self._product(x, axis)
        current.hold()
        output = self._product(x, axis)
        if self.solved is not None or axis != self.axis or x.numel() == 0:
            return output
        if not current.is_original:
            current.visit = Visit(self, x, output, mend=lambda: output.add_(self._change(x)))
        elif not self.is_routed:
            current.visit = Visit(self, x, output, mend=lambda: None)
        # The products of a stack's experts may be copied before any other call shows.
        if self.is_routed:
            current.hold()
        return output

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        if self.solved is None or getattr(threading.current_thread(), "is_original", True):
            return self.original.to(dtype)
        if self.decoded is None:
            self.decoded = self.solved.dequantize(self.original.dtype).to(self.original.device)
        return self.decoded.to(dtype)

    def solve(self, solver: LayerSolver, samples: list[Sample]) -> None:
        weight = self.original if self.axis == 1 else self.original.T
        try:
            solved = solver.solve(samples, weight, self.choice.format, _HEADROOM * self.choice.amax)
        except ValueError as error:
            raise ValueError(f"cannot calibrate {self.choice.name!r}: {error}") from None
        self.solved = solved if self.axis == 1 else solved.T

    def rounded(self) -> MxTensor:
        amax = _HEADROOM * self.choice.amax
        return quantize(
            self.original, self.choice.format, axis=self.axis, scale_rule="mse", tensor_amax=amax
        )

    def _product(self, x: torch.Tensor, axis: int) -> torch.Tensor:
        values = self.dense(x.dtype)
        return x @ (values if axis == 0 else values.T)

    def _change(self, x: torch.Tensor) -> torch.Tensor:
        change = self.dense(x.dtype) - self.original.to(x.dtype)
        return x @ (change if self.axis == 0 else change.T)


def probed(choices: list[Choice]) -> list[Weight]:
    """A stand-in for each parameter."""
    modules: dict[str, int] = {}
    weights = []
    for number, choice in enumerate(choices):
        values = choice.parameter.detach()
        module = modules.setdefault(choice.name.rpartition(".")[0], number)
        is_routed = values.ndim == 3 or ".experts." in f".{choice.name}"
        axis = choice.axis - (values.ndim - 2)
        # Experts run one after another, and each with all of its matrices.
        probes = [
            Probe(choice, matrix, axis, is_routed, rank=(not is_routed, module, expert, number))
            for expert, matrix in enumerate(values if values.ndim == 3 else [values])
        ]
        weights.append(Weight(probes, values.shape, values.dtype, values.device))
    return weights


def solution(weight: Weight) -> MxTensor | None:
    """`None` if no pass has reached it. Experts that no token chose are rounded."""
    probes: tuple[Probe, ...] = weight.matrices
    if all(probe.solved is None for probe in probes):
        return None
    matrices = [probe.solved or probe.rounded() for probe in probes]
    return Rows.of(matrices).as_tensor(weight.shape, probes[0].choice.axis)
