"""From the names of a model's parameters to those of its checkpoint."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from importlib.util import find_spec

from . import _native
from ._tensor import MxTensor, inner_of

#: An end that more names share, such as `q_proj.weight`, tells nothing.
_MOST_ALIKE = 16


def as_stored(
    checkpoint: _native.Checkpoint, tensors: Mapping[str, MxTensor]
) -> dict[str, MxTensor]:
    """The same rows under the checkpoint's names. What it has no place for is a `KeyError`."""
    for tensor in tensors.values():
        inner_of(tensor)
    names, config = set(checkpoint.names()), checkpoint.config_json()
    stored = with_prefixes_of(names, tensors)
    if stored.keys() - names and config and all(map(find_spec, ["torch", "transformers"])):
        from .torch._saving import as_saved

        stored = with_prefixes_of(names, as_saved(config, tensors))
    for name in stored:
        checkpoint.info(name)
    return stored


def with_prefixes_of(
    names: Collection[str], tensors: Mapping[str, MxTensor]
) -> dict[str, MxTensor]:
    """Models are saved and loaded with and without their heads and wrappers, which changes how all
    of their names start. This makes the change that finds most of them, if one does."""
    if all(name in names for name in tensors):
        return dict(tensors)
    starts = defaultdict(list)
    for name in names:
        for start, end in _cuts(name):
            starts[end].append(start)
    counts = Counter(change for name in tensors for change in _changes(name, starts))
    most = max(counts.values(), default=0)
    best = [change for change, count in counts.items() if count == most]
    if len(best) != 1:
        return dict(tensors)
    old, new = best[0]
    return {
        new + name.removeprefix(old) if name.startswith(old) else name: tensor
        for name, tensor in tensors.items()
    }


def _changes(name: str, starts: Mapping[str, list[str]]) -> list[tuple[str, str]]:
    """What its start may be and become, given the longest end that some others have too."""
    for old, end in _cuts(name):
        if 0 < len(starts.get(end, [])) <= _MOST_ALIKE:
            # One layer never stands for another.
            return [(old, new) for new in starts[end] if not (old and re.search(r"\b\d+\.", new))]
    return []


def _cuts(name: str) -> list[tuple[str, str]]:
    """Each start of a name with its end, which holds at least a module's name."""
    places = [0, *(dot.end() for dot in re.finditer(r"\.(?=.*\.)", name))]
    return [(name[:place], name[place:]) for place in places]
