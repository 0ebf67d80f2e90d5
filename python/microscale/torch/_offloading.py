"""Models whose weights accelerate keeps on the host or on disk, and fetches for each call."""

import functools
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

Fetch: TypeAlias = Callable[[], Tensor]


def take_over_offloading(
    model: nn.Module, streamed: Collection[Tensor], undo: ExitStack
) -> dict[Tensor, tuple[Fetch, torch.device]]:
    """Switches accelerate's hooks off, since a pass that is held in a module would lose its weights
    to another that leaves it. All offloaded tensors but the `streamed` ones come to their device.

    Returns how to fetch each of those, and the device that it runs on.
    """
    wanted, found = set(streamed), {}
    # A stack is fetched whole, for one expert after another.
    latest = functools.lru_cache(2)(lambda hook, name: hook.weights_map[name])
    undo.callback(latest.cache_clear)
    for module in model.modules():
        for hook in _offloading_hooks(getattr(module, "_hf_hook", None)):
            undo.callback(setattr, hook, "offload", True)
            hook.offload, device = False, torch.device(hook.execution_device)
            below = {"recurse": hook.place_submodules, "remove_duplicate": False}
            for name, old in [*module.named_parameters(**below), *module.named_buffers(**below)]:
                if old in wanted:
                    found[old] = functools.partial(latest, hook, name), device
                elif old.is_meta:
                    path, _, leaf = name.rpartition(".")
                    owner, values = module.get_submodule(path), hook.weights_map[name].to(device)
                    is_parameter = isinstance(old, nn.Parameter)
                    undo.callback(setattr, owner, leaf, old)
                    setattr(owner, leaf, nn.Parameter(values, False) if is_parameter else values)
    return found  # type: ignore[return-value]


def _offloading_hooks(hook: Any) -> list[Any]:
    return [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]
