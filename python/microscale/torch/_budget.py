"""Mixing formats so that a model in memory fits a size, by each weight's measured sensitivity."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _native
from .._measuring import formats
from .._options import Size
from ._backward import fisher_gradients, random_signs
from ._lockstep import call_with
from ._modules import Choice
from ._projections import Projection, Subject
from ._sensitivity import Sensitivity

#: About how many of a weight's values are rounded to each format, to find its error.
_SAMPLE_LEN = 1 << 15
#: The most batches that the backward pass takes.
_MEASURED_BATCHES = 16


def mixed(
    subject: Subject,
    choices: Sequence[Choice],
    batches: Sequence[Any],
    target_size: Size | None,
    bits: float | None,
    show: Callable[[str, int, int], object],
) -> list[Choice]:
    """The choices, with wider formats where no pattern has set one and they gain most."""
    # Offloading leaves a tied head apart from its embedding.
    tied = getattr(subject.model, "all_tied_weights_keys", {}).keys() - {c.name for c in choices}
    parameters = {name: each for name, each in subject.model.named_parameters() if name not in tied}
    lens = {name: parameter.numel() for name, parameter in parameters.items()}
    if bits is not None and not 1 <= bits <= 32:
        raise ValueError(f"expected bits a weight, such as 4.5, not {bits}")
    room = (
        _native.parse_size(str(target_size)) if bits is None else int(bits * sum(lens.values()) / 8)
    )
    sizes = {name: lens[name] * each.element_size() for name, each in parameters.items()}
    groups: dict[object, list[Choice]] = defaultdict(list)
    for choice in choices:
        sizes[choice.name] = math.ceil(
            lens[choice.name] * formats(choice.format)["bits_per_weight"] / 8
        )
        if not choice.is_set:
            del sizes[choice.name]
            # Engines run the experts of a layer in one format.
            block, is_expert, _ = choice.name.partition("experts.")
            groups[block if is_expert else choice.group].append(choice)
    if not groups:
        raise ValueError("the patterns leave no weight whose format a size could choose")

    stacks: dict[str, list[Projection]] = defaultdict(list)
    for projection in subject.projections:
        stacks[projection.name].append(projection)
    losses = _losses(subject, batches[:: -(-len(batches) // _MEASURED_BATCHES)], show)
    measured = [
        [(lens[c.name], *_sample(stacks[c.name]), losses[c.name]) for c in group]
        for group in groups.values()
    ]
    narrowest = next(iter(groups.values()))[0].format
    picks = _native.mix(narrowest, measured, sum(sizes.values()), room)
    picked = {
        c.name: format for group, format in zip(groups.values(), picks, strict=True) for c in group
    }
    return [replace(choice, format=picked.get(choice.name, choice.format)) for choice in choices]


def _losses(
    subject: Subject, batches: Sequence[Any], show: Callable[[str, int, int], object]
) -> dict[str, float]:
    """The loss is the KL divergence of `logits`, or else the squared error of all outputs."""
    random, device = torch.Generator().manual_seed(0), subject.projections[0].device
    with ExitStack() as undo:
        sensitivity = Sensitivity(subject, undo)

        def with_leaves(module: nn.Module, *arguments: Any) -> Any:
            return tree_map_only(
                Tensor, lambda x: sensitivity.leaf(x) if x.is_floating_point() else x, arguments
            )

        undo.enter_context(subject.model.register_forward_pre_hook(with_leaves, with_kwargs=True))
        for done, batch in enumerate(batches):
            show("measuring", done, len(batches))
            result = call_with(subject.model, batch, device)
            if isinstance(logits := getattr(result, "logits", None), Tensor):
                sensitivity.backpropagate([logits], [fisher_gradients(logits, random)])
                continue
            outputs = [y for y in tree_leaves(result) if isinstance(y, Tensor) and y.requires_grad]
            if not outputs:
                raise ValueError("a size needs gradients, and none of the model's outputs has any")
            sensitivity.backpropagate(
                outputs, [random_signs(y, random).to(y.dtype) for y in outputs]
            )
    names = {projection.parts[0]: projection.name for projection in subject.projections}
    losses: dict[str, float] = defaultdict(float)
    for part, loss in sensitivity.losses():
        losses[names[part]] += loss
    return losses


def _sample(stack: Sequence[Projection]) -> tuple[list[float], float]:
    """Evenly spaced rows, padded to whole blocks, and the largest magnitude."""
    step = math.prod(stack[0].shape) * len(stack) // _SAMPLE_LEN | 1
    rows, amax = [], 0.0
    for weight in (projection.read() for projection in stack):
        rows.append(nn.functional.pad(weight[::step].float(), (0, -weight.shape[1] % 32)))
        amax = max(amax, float(weight.abs().max()))
    return torch.cat(rows).flatten().tolist(), amax
