"""Mapping a torch model's parameter names to its checkpoint's tensor names."""

from collections import Counter
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from typing import NamedTuple

from . import _native
from ._tensor import MxTensor, inner_of


def as_stored(
    checkpoint: _native.Checkpoint, tensors: Mapping[str, MxTensor]
) -> dict[str, MxTensor]:
    """`tensors` under the checkpoint's names. One that it has no place for is a `KeyError`."""
    for tensor in tensors.values():
        inner_of(tensor)
    names, config = set(checkpoint.names()), checkpoint.config_json()
    stored = with_prefix_of(names, tensors)
    if stored.keys() - names and config and all(map(find_spec, ["torch", "transformers"])):
        from .torch._saving import as_saved

        stored = with_prefix_of(names, as_saved(config, tensors))
    for name in stored:
        checkpoint.info(name)
    return stored


def with_prefix_of(names: Collection[str], tensors: Mapping[str, MxTensor]) -> dict[str, MxTensor]:
    """Models are saved and loaded with and without their heads and wrappers, which adds to the
    start of all their names. This drops or adds the prefix by which most are among `names`."""
    if all(name in names for name in tensors):
        return dict(tensors)
    votes = Counter(
        _Change(drops=prefix) for name in tensors for prefix, rest in _cuts(name) if rest in names
    )
    votes.update(
        _Change(adds=prefix)
        for name in names
        for prefix, rest in _cuts(name)
        if prefix and rest in tensors
    )
    most = max(votes.values(), default=0)
    best = [change for change, count in votes.items() if count == most] or [_Change()]
    renamed = [
        {change.apply(name): tensor for name, tensor in tensors.items()} for change in best[:2]
    ]
    if len(best) > 1:
        examples = " or ".join(repr(next(name for name in fit if name in names)) for fit in renamed)
        raise ValueError(
            f"the tensor names match in several places, such as {examples}; give them in full"
        )
    return renamed[0]


class _Change(NamedTuple):
    drops: str = ""
    adds: str = ""

    def apply(self, name: str) -> str:
        return self.adds + name.removeprefix(self.drops)


def _cuts(name: str) -> list[tuple[str, str]]:
    """Each prefix of a name, from the empty one on, with the rest."""
    places = [0, *(index + 1 for index, letter in enumerate(name) if letter == ".")]
    return [(name[:place], name[place:]) for place in places]
