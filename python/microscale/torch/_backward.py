"""Backward passes through a model whose products are watched.

Layers are run again on the way back, and their inputs wait off the device, so that memory does not
grow with the model's depth.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from ._paging import Spill
from ._projections import Products, Subject, wrap_forward


class BackwardPass(Products):
    """The products of a model that gradients pass through, until `undo`."""

    def __init__(self, subject: Subject, undo: ExitStack) -> None:
        #: The tensors that gradients must be taken for, so that they pass all projections.
        self._leaves: list[Tensor] = []
        self._spill = Spill(undo)
        undo.enter_context(subject.using(self))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(set_checkpoint_early_stop(False))
        for layer in subject.layers.values():
            wrap_forward(layer, self._checkpoint, undo)
        for module in subject.model.modules():
            if isinstance(module, nn.Embedding):
                undo.enter_context(module.register_forward_hook(self._look_up))

    def leaf(self, values: Tensor) -> Tensor:
        """A copy of some values that gradients are taken for."""
        self._leaves.append(values.detach().requires_grad_())
        return self._leaves[-1].clone()

    def backpropagate(self, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        torch.autograd.grad(outputs, self._leaves, gradients, allow_unused=True)
        self._leaves.clear()

    def _look_up(self, module: nn.Embedding, tokens: Any, rows: Tensor) -> Tensor:
        return self.leaf(rows)

    def _run_layer(self, run: Callable[[], Any], is_again: bool) -> Any:
        return run()

    def _checkpoint(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        runs = iter([False])

        def run(*args: Any) -> Any:
            return self._run_layer(lambda: forward(*args, **kwargs), next(runs, True))

        with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda read: read()):
            return checkpoint(run, *args, use_reentrant=False)

    def _pack(self, tensor: Tensor) -> Callable[[], Tensor]:
        if type(tensor) is not Tensor or not tensor.requires_grad or not tensor.numel():
            return lambda: tensor
        read, device = self._spill.put(tensor), tensor.device
        return lambda: read().to(device)


def fisher_gradients(logits: Tensor, random: torch.Generator) -> Tensor:
    """Random gradients whose covariance is the curvature of the KL divergence."""
    # Smaller probabilities would give subnormal squares, which slow every later step.
    probabilities = logits.detach().float().softmax(-1).clamp_(min=1e-20)
    signed = probabilities.sqrt().mul_(random_signs(logits, random))
    return signed.addcmul_(probabilities, signed.sum(-1, keepdim=True), value=-1).to(logits.dtype)


def random_signs(like: Tensor, random: torch.Generator) -> Tensor:
    """They are drawn on the CPU, and so are the same on every device."""
    bits = torch.randint(2, like.shape, generator=random, dtype=torch.int8, device="cpu")
    return bits.to(like.device).mul_(2).sub_(1)
