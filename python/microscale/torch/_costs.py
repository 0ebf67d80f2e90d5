"""The memory and the time that calibrating in transformers takes, within a factor of about two."""

import time
from collections.abc import Mapping, Sequence

import torch

from .. import _native
from ._language_model import LanguageModel
from ._lockstep import solving_bytes
from ._paging import free_bytes
from ._projections import Experts, Projection

#: The memory of a process with torch and transformers.
_OVERHEAD_BYTES = 800e6
#: The factor by which other work lengthens the products' time.
_OVERHEAD = 1.5
#: The seconds that one thread takes to round a weight, and to read one.
_ROUNDING, _READING = 60e-9, 1e-9
#: The most passages that are sampled at once, and the bytes that their cache may always take.
_MOST_PASSAGES, _CACHE_BYTES = 96, 1 << 28


class Costs:
    def __init__(
        self,
        model: LanguageModel,
        projections: Sequence[Projection],
        top_k: Mapping[Experts, int],
        threads: int,
    ) -> None:
        self._model, self._device, self._threads = model, model.device, threads
        self._projections = [p for p in projections if p is not model.head]
        shares = {p: k / len(b.ups) for b, k in top_k.items() for p in [*b.ups, *b.downs]}
        #: The outputs and the inputs of each projection, and the share of tokens that it sees.
        self._shapes = [(*p.shape, shares.get(p, 1.0)) for p in self._projections]
        self._layers = len({projection.layer for projection in self._projections})
        self._config = model.model.config.get_text_config()

    def passages_at_a_time(self, passage_len: int) -> int:
        """On the CPU their cache takes no more than solving will, however deep the model is."""
        room = max(solving_bytes(self._projections) // 2, _CACHE_BYTES)
        room = room if self._device.type == "cpu" else free_bytes(self._device) // 4
        hidden, heads = (self._size(name) for name in ["hidden_size", "num_attention_heads"])
        keys = self._size("num_key_value_heads", heads) * self._size("head_dim", hidden // heads)
        # A recurrent layer's state is about as large as the keys and values of a passage.
        cache = 4 * 2 * keys * passage_len * self._layers
        return min(max(room // max(cache, 1), 1), _MOST_PASSAGES)

    def estimate(
        self, tokens: int, sampled: int, weighs_tokens: bool, is_low_effort: bool
    ) -> tuple[int, float]:
        """The peak bytes on the device, and the seconds."""
        weights = sum(outputs * inputs for outputs, inputs, _ in self._shapes)
        forward = sum(outputs * inputs * share for outputs, inputs, share in self._shapes)
        head = self._model.vocabulary_len * self._size("hidden_size")
        products = sampled * (forward + head) + tokens * forward
        if not is_low_effort:
            for outputs, inputs, share in self._shapes:
                seen = max(tokens * share, min(tokens, _native.ENOUGH_TOKENS))
                products += inputs * (
                    seen * (2 * outputs + inputs / 2) + inputs * (inputs / 6 + 4 * outputs)
                )
        products *= 2.2 if weighs_tokens else 1 if is_low_effort else 1.2
        passage_len = _native.PASSAGE_LEN
        steps = -(-sampled // (self.passages_at_a_time(passage_len) * passage_len)) * passage_len
        is_kept = 2 * weights <= self._model.room_for_weights()
        on_host = weights * (
            _ROUNDING / (3 if is_low_effort else 1) + _READING * (3 + steps * (not is_kept))
        )
        seconds = _OVERHEAD * products / self._multiplications_a_second() + on_host / self._threads

        widest = max((max(shape[:2]) for shape in self._shapes), default=0)
        activations = 4 * tokens * 2 * (2 * widest + 5 * self._size("hidden_size"))
        solving = 0 if is_low_effort else solving_bytes(self._projections)
        room = max(free_bytes(self._device) * 3 // 4 - solving, 0)
        return int(_OVERHEAD_BYTES + solving + min(activations, room)), seconds

    def _size(self, name: str, default: int = 1) -> int:
        size = self._config.to_dict().get(self._config.attribute_map.get(name, name))
        return size if isinstance(size, int) and size > 0 else default

    def _multiplications_a_second(self) -> float:
        side = 768 if self._device.type == "cpu" else 4096
        operand, times = torch.ones(side, side, device=self._device), []
        for _ in range(3):
            start = time.perf_counter()
            float((operand @ operand)[0, 0])
            times.append(time.perf_counter() - start)
        return side**3 / min(times)
