"""`calibrate`: the machinery of the transformers runner, for any PyTorch model in memory."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._callbacks import ProgressOption, monitoring
from .._options import Formats, Globs, Size, flags, patterns
from .._rows import Rows
from .._tensor import MxTensor
from ._budget import mixed
from ._curvature import Curvature
from ._fitting import Fitter
from ._lockstep import Lockstep
from ._modules import Choice, choose, substitute
from ._offloading import Fetch, take_over_offloading
from ._projections import NonFinite, Part, Projection, Subject
from ._weight import Weight

MAX_BATCHES = 1024


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    format: str = "mxfp4",
    *,
    keep: Globs = (),
    set: Formats = (),
    dynamic_activations: bool = False,
    target_size: Size | None = None,
    bits: float | None = None,
    progress: ProgressOption = None,
) -> dict[str, MxTensor]:
    """Quantizes a model's linear layers and experts so that its outputs change least.

    Each layer is fitted to the inputs that the quantized layers before it give, and makes up for
    what they have lost. The model runs on its own device, in evaluation mode, and is left as it
    was. Weights that accelerate has offloaded are fetched one at a time.

    >>> from torch import nn
    >>> model = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 8))
    >>> tensors = microscale.torch.calibrate(model, [torch.randn(256, 64)], "nvfp4")
    >>> tensors["2.weight"]
    MxTensor(format='nvfp4', shape=(8, 96), axis=1, nbytes=432)

    Args:
        batches: At most 1024, with a few thousand tokens in all. Each is a dict of `forward`'s
            keywords, a tuple of its arguments, or its one tensor. What an `attention_mask` hides
            does not count, among the keywords or in a dict that is the first argument.
        keep: As for `quantize_checkpoint`, as are `format`, `set` and `progress`.
        dynamic_activations: Fits the weights to rounded inputs, and gives each tensor the
            `input_amax` that `quantize_checkpoint` needs for the same keyword.
        target_size: Mixes `format` with NVFP4 and MXFP8, by a backward pass, so that all parameters
            fit and lose least. Those that stay dense count as they are in memory.
        bits: The same, for so many bits a parameter.

    Returns:
        A tensor for each quantized parameter by its name, for the `tensors` of `pack` or of
        `quantize_checkpoint`. One that no batch uses as a linear layer is left out, with a warning.
    """
    if target_size is not None and bits is not None:
        raise ValueError("calibrate takes either a target_size or bits")
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as undo:
        choices = choose(model, flags(format=format, set=patterns(set, keep)))
        batches = _listed(batches)
        subject = _subject(model, choices, undo)
        show = undo.enter_context(monitoring(progress)).show or (lambda *progress: None)
        try:
            if target_size is not None or bits is not None:
                choices = mixed(subject, choices, batches, target_size, bits, show)
            tensors = _fit(subject, choices, batches, dynamic_activations, show, undo)
        except NonFinite as error:
            raise ValueError(f"cannot calibrate {subject.place!r}: {error}") from None

    if missed := [choice.name for choice in choices if choice.name not in tensors]:
        message = f"{len(missed)} of the weights never ran as a linear layer, such as {missed[0]!r}"
        if not tensors:
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
    return tensors


@dataclass(frozen=True)
class _HeldRows:
    """Rows of a matrix of a parameter, like a `_native.Slice` of a checkpoint."""

    fetch: Fetch
    #: The matrix's index if the parameter is a stack, and the axis of its inputs.
    index: tuple[int, ...]
    axis: int
    start: int
    shape: tuple[int, int]

    def cut(self, start: int, stop: int) -> "_HeldRows":
        return replace(self, start=self.start + start, shape=(stop - start, self.shape[1]))

    def read(self) -> Tensor:
        matrix = self.fetch()[self.index]
        return (matrix if self.axis == 1 else matrix.T)[self.start : self.start + self.shape[0]]


def _subject(model: nn.Module, choices: Sequence[Choice], undo: ExitStack) -> Subject:
    offloaded = take_over_offloading(model, [choice.parameter for choice in choices], undo)
    stand_ins = {}
    for choice in choices:
        parameter = choice.parameter
        if parameter.is_meta and parameter not in offloaded:
            raise ValueError(f"{choice.name!r} has no values: it is on the meta device")
        fetch, device = offloaded.get(parameter, (parameter.detach, parameter.device))
        axis = choice.axis - (parameter.ndim - 2)
        shape = parameter.shape[-1 - axis], parameter.shape[-2 + axis]
        indices = [(index,) for index in range(len(parameter))] if parameter.ndim == 3 else [()]
        matrices = [
            Projection([Part(_HeldRows(fetch, index, axis, 0, shape))], axis) for index in indices
        ]
        stand_ins[id(parameter)] = Weight(matrices, parameter.shape, parameter.dtype, device)
    substitute(model, stand_ins, undo)
    for module in model.modules():
        undo.callback(setattr, module, "training", module.training)
        module.training = False
    return Subject(model, undo)


def _fit(
    subject: Subject,
    choices: Sequence[Choice],
    batches: Sequence[Any],
    rounds_inputs: bool,
    show: Callable[[str, int, int], object],
    undo: ExitStack,
) -> dict[str, MxTensor]:
    by_name = {choice.name: choice for choice in choices}
    for projection in subject.projections:
        choice = by_name[projection.name]
        projection.parts[0].treatment = _native.Treatment(
            choice.format, rounds_inputs, choice.group
        )
    pieces: dict[Projection, list[MxTensor]] = defaultdict(list)
    amaxes: dict[str, float] = defaultdict(float)

    def record(
        projection: Projection,
        part: Part,
        weight: Tensor,
        quantized: _native.Quantized,
        input_amax: float,
    ) -> None:
        pieces[projection].append(MxTensor(quantized.tensor()))
        amaxes[projection.name] = max(amaxes[projection.name], input_amax)

    fitter, count = Fitter(subject, record, Curvature(undo)), len(subject.projections)
    pending = {*subject.projections}
    lockstep = Lockstep(subject, batches, pending, fitter, None, undo)
    show("calibrating", 0, count)
    lockstep.begin()
    while target := lockstep.next_target():
        lockstep.fit(target)
        show("calibrating", count - len(pending), count)

    stacks: dict[str, list[MxTensor]] = defaultdict(list)
    for projection in [p for p in subject.projections if p.name in amaxes]:
        if projection in pending:
            # It is an expert that no token chose.
            fitter.round(projection, torch.ones(projection.shape[1]), 0.0)
        stacks[projection.name] += pieces[projection]
    tensors = {}
    for name, stack in stacks.items():
        tensors[name] = Rows.of(stack).as_tensor(by_name[name].parameter.shape, by_name[name].axis)
        tensors[name].input_amax = amaxes[name] if rounds_inputs else None
    return tensors


def _listed(batches: Iterable[Any]) -> list[Any]:
    if isinstance(batches, Mapping | Tensor):
        raise TypeError("expected several batches, such as a list of one")
    listed = list(itertools.islice(batches, MAX_BATCHES + 1))
    if not 0 < len(listed) <= MAX_BATCHES:
        raise ValueError(f"calibrating takes 1 to {MAX_BATCHES} batches, of any size")
    return listed
