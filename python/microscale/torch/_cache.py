"""The keys and values that a model caches, to measure their ranges or to round them."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import DynamicCache

from ._projections import Projection, Subject, rounded

#: Takes the projection of an attention's keys, and its keys (0) or its values (1).
Watcher = Callable[[Projection, int, Tensor], Tensor]


class _WatchedCache(DynamicCache):  # type: ignore[misc]
    """Stands for the cache of a pass, which need not have one."""

    def __init__(self, config: Any, watch: Callable[[int, Tensor], Tensor], inner: Any) -> None:
        super().__init__(config=config)
        self._watch, self._inner = watch, inner

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        watched = self._watch(0, keys), self._watch(1, values)
        return watched if self._inner is None else self._inner.update(*watched, *args, **kwargs)


@contextmanager
def watching(subject: Subject, keys: Iterable[Projection], watcher: Watcher) -> Iterator[None]:
    """Passes all that the attentions of these `keys` would cache through `watcher`."""

    def lend(
        projection: Projection, attention: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        is_renamed = "cache" in inspect.signature(attention.forward).parameters
        name = "cache" if is_renamed else "past_key_values"
        cache = _WatchedCache(subject.model.config, partial(watcher, projection), kwargs.get(name))
        return args, kwargs | {name: cache}

    with ExitStack() as undo:
        for projection in keys:
            attention = subject.model.get_submodule(projection.name.rsplit(".", 2)[0])
            hook = partial(lend, projection)
            undo.enter_context(attention.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def as_declared(projection: Projection, half: int, cached: Tensor) -> Tensor:
    return rounded(cached, projection.parts[0].rows.cache_rounding()[half])


def ranges(
    subject: Subject, keys: list[Projection], run: Callable[[], object]
) -> dict[Projection, list[float]]:
    """The largest magnitudes of each attention's keys and values, while the model is `run`."""
    amaxes: dict[Projection, list[float]] = {}

    def measure(projection: Projection, half: int, cached: Tensor) -> Tensor:
        seen = amaxes.setdefault(projection, [0.0, 0.0])
        seen[half] = max(seen[half], float(cached.abs().max()))
        return cached

    with watching(subject, keys, measure):
        run()
    for projection in set(keys) - amaxes.keys():
        raise ValueError(f"the attention of `{projection.name}` caches nothing to find scales for")
    return amaxes
