"""GPTQ-style calibration of any PyTorch model, of which nothing is known but how to call it.

Each batch goes through the model twice, side by side: through the original, and through the model
as it is quantized so far. Every pass is held when it first multiplies by a matrix that is yet to be
quantized. Once all are held, the earliest such matrix is solved for the inputs that they have
brought, and they go on. So the model runs each batch once in each form, whatever its architecture.
"""

import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from .._callbacks import Callbacks, ProgressOption, monitoring
from .._options import Formats, Globs, flags, patterns
from .._tensor import MxTensor
from ._modules import choose, substitute
from ._passes import Pass, RngState, copied_to
from ._probes import Probe, probed, solution
from ._statistics import LayerSolver, Sample

MAX_BATCHES = 1024
#: Each pass has a team of torch's threads, and a process can have only so many.
_MOST_THREADS = 2 * MAX_BATCHES


def calibrate(
    model: nn.Module,
    batches: Iterable[Any],
    format: str = "mxfp4",
    *,
    keep: Globs = (),
    set: Formats = (),
    progress: ProgressOption = None,
) -> dict[str, MxTensor]:
    """Quantizes a model's linear layers and experts so that its outputs change least.

    Each layer is fitted to the inputs that the quantized layers before it give, and makes up for
    what they have lost. The model runs on its own device, in evaluation mode, and is left as it
    was. Memory holds the live activations of all batches twice, and one layer's statistics.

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

    Returns:
        A tensor for each quantized parameter by its name, for the `tensors` of `pack` or of
        `quantize_checkpoint`. One that no batch uses as a linear layer is left out, with a warning.
    """
    choices = choose(model, flags(format=format, set=patterns(set, keep)))
    batches = _listed(batches)
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as undo:
        stand_ins = probed(choices)
        substitute(
            model,
            {
                id(choice.parameter): weight
                for choice, weight in zip(choices, stand_ins, strict=True)
            },
            undo,
        )
        _prepare(model, len(batches), undo)
        pairs = [_Pair.of(model, batch, seed, undo) for seed, batch in enumerate(batches)]
        count = sum(len(weight.matrices) for weight in stand_ins)
        _solve_all(pairs, count, undo.enter_context(monitoring(progress)))

    tensors = {
        choice.name: solution(weight) for choice, weight in zip(choices, stand_ins, strict=True)
    }
    if missed := [name for name, tensor in tensors.items() if tensor is None]:
        message = f"{len(missed)} of the weights never ran as a linear layer, such as {missed[0]!r}"
        if len(missed) == len(tensors):
            raise ValueError(message)
        warnings.warn(message, stacklevel=2)
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


@dataclass(frozen=True)
class _Pair:
    """The two passes of one batch, which draw the same random numbers."""

    original: Pass
    quantized: Pass
    mask: torch.Tensor | None

    @staticmethod
    def of(model: nn.Module, batch: Any, seed: int, undo: ExitStack) -> "_Pair":
        device = next(model.parameters()).device

        def start(is_original: bool) -> Pass:
            new = Pass(_call(model, copied_to(device, batch)), RngState(device, seed), is_original)
            undo.callback(new.abandon)
            return new

        return _Pair(start(is_original=True), start(is_original=False), _padding_mask(batch))

    def sample_at(self, probe: Probe) -> Sample | None:
        original, quantized = self.original.visit, self.quantized.visit
        if quantized is None or quantized.matrix is not probe:
            return None
        is_paired = (
            original is not None
            and original.matrix is probe
            and original.output.shape == quantized.output.shape
            and (original.stream is None) == (quantized.stream is None)
        )
        return Sample(quantized, original if is_paired else None, self.mask)


def _solve_all(pairs: list[_Pair], count: int, callbacks: Callbacks) -> None:
    passes = [pass_ for pair in pairs for pass_ in [pair.original, pair.quantized]]
    show = callbacks.show or (lambda *progress: None)
    show("calibrating", 0, count)
    for pass_ in passes:
        pass_.advance()
    solver = LayerSolver()
    for done in range(1, count + 1):
        held_at = [pair.quantized.visit.matrix for pair in pairs if pair.quantized.visit]
        if not held_at:
            return
        probe = min(held_at, key=lambda probe: probe.rank)
        probe.solve(solver, [sample for pair in pairs if (sample := pair.sample_at(probe))])
        show("calibrating", done, count)
        for pass_ in passes:
            if done < count and pass_.visit and pass_.visit.matrix is probe:
                pass_.advance()
        probe.decoded = None


def _padding_mask(batch: Any) -> torch.Tensor | None:
    """The batch's `attention_mask` if it marks padding. Additive masks go by the same name."""
    # sentence-transformers takes its features as one argument.
    keywords = batch[0] if isinstance(batch, list | tuple) and batch else batch
    mask = keywords.get("attention_mask") if isinstance(keywords, Mapping) else None
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        return None
    is_token = mask == 1
    return is_token if is_token.any() and (is_token | (mask == 0)).all() else None


def _listed(batches: Iterable[Any]) -> list[Any]:
    if isinstance(batches, Mapping | torch.Tensor):
        raise TypeError("expected several batches, such as a list of one")
    listed = list(itertools.islice(batches, MAX_BATCHES + 1))
    if not 0 < len(listed) <= MAX_BATCHES:
        raise ValueError(f"calibrating takes 1 to {MAX_BATCHES} batches, of any size")
    return listed


def _prepare(model: nn.Module, batches: int, undo: ExitStack) -> None:
    for module in model.modules():
        undo.callback(setattr, module, "training", module.training)
        module.training = False
    threads = torch.get_num_threads()
    if 2 * batches * threads > _MOST_THREADS:
        undo.callback(torch.set_num_threads, threads)
        torch.set_num_threads(_MOST_THREADS // (2 * batches))


def _call(model: nn.Module, batch: Any) -> Callable[[], object]:
    if not isinstance(batch, dict):
        return partial(model, *batch) if isinstance(batch, list | tuple) else partial(model, batch)
    # A KV cache would hold the keys and values of all layers.
    if "use_cache" in inspect.signature(model.forward).parameters:
        batch.setdefault("use_cache", False)
    return partial(model, **batch)
