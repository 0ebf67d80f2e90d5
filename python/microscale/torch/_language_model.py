"""A causal language model of transformers, with its head apart from its layers: logits for all
tokens at once would take more memory than anything else.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._paging import free_bytes
from ._projections import DryProducts, Products, Projection, Subject, on_host, rounded
from ._stored import StoredModel
from ._wiring import Wiring

#: The most logits at a time.
_TILE_LEN = 1 << 25
#: In place of a logit of minus infinity, whose differences are NaN.
_LOWEST_LOGIT = -1e4


class _AtHead(BaseException):
    """Ends a pass with the inputs of the head."""


class Declared(Products):
    """Products whose inputs are rounded as the checkpoint declares.

    With a `room` in bytes, they keep so many weights on the device for the next call.
    """

    def __init__(self, room: int = 0) -> None:
        self._room = room
        self._kept: dict[Projection, Tensor] = {}

    def forward(self, projection: Projection, x: Tensor) -> Tensor:
        x = rounded(x, projection.parts[0].rows.input_rounding())
        outputs, inputs = projection.shape
        if projection not in self._kept and 4 * outputs * inputs <= self._room:
            weight = projection.read()
            narrow = weight.bfloat16()
            self._kept[projection] = narrow if torch.equal(narrow.float(), weight) else weight
            self._room -= self._kept[projection].nbytes
        kept = self._kept.get(projection)
        return projection.apply(x) if kept is None else x @ kept.to(x.dtype).T


class _HeadAlone(DryProducts):
    def __init__(self, head: Projection | None, products: Products) -> None:
        self._head, self._products = head, products

    def forward(self, projection: Projection, x: Tensor) -> Tensor:
        if projection is self._head:
            return self._products.forward(projection, x)
        return super().forward(projection, x)


class LanguageModel:
    def __init__(self, stored: StoredModel, device: torch.device) -> None:
        self.model, self.device, self._stored = stored.model, device, stored
        self.subject = Subject(self.model, ExitStack())
        self._head_module = self.model.get_output_embeddings()
        matrices = getattr(getattr(self._head_module, "weight", None), "matrices", [None])
        self.head: Projection | None = matrices[0]
        self.vocabulary_len = 0

    def trace(self) -> Wiring:
        """Makes a dry run, and refuses a model that uses a weight that it has not loaded."""
        tokens = torch.arange(3, 19, device=self.device)[None]
        wiring = Wiring(self.subject, self._stored.vectors, lambda: self(tokens))
        head_weight = getattr(self._head_module, "weight", None)
        for parameter, fault in self._stored.faults.items():
            if parameter in wiring.used and parameter is not head_weight:
                raise ValueError(fault)
        logits = getattr(wiring.output, "logits", None)
        if self.head in wiring.calls and logits is not None and self.model.can_generate():
            self.vocabulary_len = logits.shape[-1]
        else:
            self.head = None
        return wiring

    def __call__(self, tokens: Tensor) -> Any:
        return self.model(input_ids=tokens, use_cache=False)

    def hidden_states(self, tokens: Tensor) -> Tensor | None:
        """What the head reads, with a row for each token; `None` without a head."""

        def stop(module: Any, inputs: tuple[Tensor, ...]) -> None:
            raise _AtHead(inputs[0].flatten(0, -2))

        try:
            with self._before_head(stop):
                self(tokens)
        except _AtHead as ended:
            hidden: Tensor = ended.args[0]
            return hidden
        return None

    def tile_len(self) -> int:
        """The number of tokens whose logits are made at a time."""
        return max(_TILE_LEN // self.vocabulary_len, 1)

    def logits(self, hidden: Tensor, products: Products) -> Tensor:
        """The model may scale or cap what its head gives, so a dry run brings `hidden` there."""
        tokens = torch.full((1, 2), 3, device=self.device)
        with (
            self.subject.using(_HeadAlone(self.head, products)),
            self._before_head(lambda module, inputs: (hidden[None],)),
        ):
            logits: Tensor = self(tokens).logits[0]
        return logits

    def sample(
        self, passages: _native.Passages, batch_len: int, advance: Callable[[int], object]
    ) -> None:
        """Decodes with the model's own cache. The library draws the tokens."""
        from transformers import GenerationConfig

        def draw(first: int, tokens: Tensor, logits: Tensor) -> Tensor:
            advance(1)
            drawn = passages.draw(first, tokens.shape[1] - 1, finite_on_host(logits))
            chosen = torch.tensor(drawn, device=logits.device)[:, None]
            return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

        def is_complete(first: int, tokens: Tensor, *_: object, **__: object) -> Tensor:
            return tokens.new_full([len(tokens)], passages.are_complete(first, len(tokens))).bool()

        # A fresh config has no end token, and no penalties.
        self.model.generation_config = GenerationConfig(max_new_tokens=passages.most_tokens - 1)
        starts = torch.tensor(passages.first_tokens(), device=self.device)[:, None]
        with self.subject.using(Declared(self.room_for_weights())):
            for first in range(0, len(starts), batch_len):
                tokens = starts[first : first + batch_len]
                sampled = self.model.generate(
                    input_ids=tokens,
                    attention_mask=torch.ones_like(tokens),
                    logits_processor=[lambda tokens, logits, at=first: draw(at, tokens, logits)],
                    stopping_criteria=[partial(is_complete, first)],
                )
                advance(passages.most_tokens - sampled.shape[1])

    def room_for_weights(self) -> int:
        """On the CPU there is none, since the system keeps the checkpoint's pages if it can."""
        return 0 if self.device.type == "cpu" else free_bytes(self.device) // 2

    @contextmanager
    def _before_head(self, hook: Callable[..., Any]) -> Iterator[None]:
        with ExitStack() as undo:
            if self.head is not None:
                undo.enter_context(self._head_module.register_forward_pre_hook(hook))
            yield


def finite_on_host(logits: Tensor) -> Any:
    return on_host(logits.float().nan_to_num(torch.nan, torch.inf, _LOWEST_LOGIT))
