"""transformers as the library's runner: for the families that its own lacks, and for GPUs.

The library has the text, the recipe and the output. It calls `Runner` on a thread of its own, and
makes its error of any exception.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from .. import _native
from . import _cache
from ._backward import BackwardPass, fisher_gradients
from ._costs import Costs
from ._curvature import Curvature, CurvaturePass
from ._language_model import Declared, LanguageModel, finite_on_host
from ._layers import Layers
from ._projections import NonFinite, Part, Projection
from ._sensitivity import Sensitivity
from ._smoothing import Smoothing, Survey
from ._stored import StoredModel

WINDOW = 512
#: The windows in each held pass, unless that would make more than so many passes.
_PASS_WINDOWS, _MOST_BATCHES = 2, 256
#: The windows that are run together, in the survey and in the backward pass.
_SURVEY_WINDOWS, _BATCH_WINDOWS = 8, 6
#: The survey and the backward pass take one of this many windows.
_SURVEYED_STEP, _MEASURED_STEP = 4, 2.5
#: The tokens at the start of a window that are left out of the backward pass's loss.
_UNSCORED = 16


@dataclass(frozen=True)
class Description:
    device: str
    layers: int
    experts: int
    vocabulary_len: int
    bos_token: int | None
    has_head: bool
    #: The stored tensors that the model multiplies by, with all of their rows.
    tensors: set[int]


class Tokenizer:
    """transformers' tokenizer, for a model that has no `tokenizer.json`."""

    def __init__(self, folder: Path, trusts_remote_code: bool) -> None:
        load = transformers.AutoTokenizer.from_pretrained
        self._load = functools.cache(lambda: load(folder, trust_remote_code=trusts_remote_code))

    def encode(self, text: str, has_special_tokens: bool) -> list[int]:
        with _quietly():
            try:
                return list(self._load().encode(text, add_special_tokens=has_special_tokens))
            except Exception as error:
                raise ValueError(f"has no tokenizer to encode the text: {_brief(error)}") from error


class Runner:
    def __init__(
        self, source: _native.Source, folder: Path, device: str | None, trusts_remote_code: bool
    ) -> None:
        self._threads, self._device = source.threads, _device_named(device)
        with _quietly():
            self._stored = StoredModel(source, folder, self._device, trusts_remote_code)
        self._model = LanguageModel(self._stored, self._device)
        self._subject = self._model.subject
        with self._working(None):
            self._wiring = self._model.trace()

        # An expert that has run stands for all in its layer.
        kinds = {projection.kind for projection in self._wiring.calls}
        self._reached = [each for each in self._subject.projections if each.kind in kinds]
        self._keys = [each for each in self._reached if each.parts[0].rows.projects_keys]
        self._costs = Costs(self._model, self._reached, self._wiring.top_k, self._threads)
        self.description = self._describe()

    def estimate(
        self, tokens: int, sampled: int, weighs_tokens: bool, is_low_effort: bool
    ) -> tuple[int, float]:
        with self._working(None):
            return self._costs.estimate(tokens, sampled, weighs_tokens, is_low_effort)

    def sample(self, passages: _native.Passages, link: _native.Link) -> None:
        with self._working(link), self._rounding_cache():
            batch_len = self._costs.passages_at_a_time(passages.most_tokens)
            batches = -(-len(passages.first_tokens()) // batch_len)
            link.start("sampling", batches * (passages.most_tokens - 1))
            self._model.sample(passages, batch_len, link.advance)

    def predict(self, tokens: list[int], window_len: int, link: _native.Link) -> Any:
        """What `logits` takes."""
        with (
            self._working(link, counts_layers=True),
            self._subject.using(Declared()),
            self._rounding_cache(),
        ):
            hidden = self._model.hidden_states(self._windows(tokens, window_len))
            return hidden, Declared(self._model.room_for_weights() // 4)

    def logits(self, prediction: Any, first: int, link: _native.Link) -> np.ndarray:
        """Those of some tokens from `first` on."""
        hidden, products = prediction
        with self._working(link):
            tile = hidden[first : first + self._model.tile_len()]
            return np.asarray(finite_on_host(self._model.logits(tile, products)))

    def sensitivities(self, tokens: list[int], link: _native.Link) -> dict[int, float]:
        windows = self._windows(tokens)
        count = min(max(round(len(windows) / _MEASURED_STEP), _BATCH_WINDOWS), len(windows))
        found = defaultdict[int, float](float)
        with self._working(link), ExitStack() as undo:
            sensitivity = Sensitivity(self._subject, undo)
            self._backpropagate(
                windows[torch.arange(count) * len(windows) // count], sensitivity, link
            )
        for part, loss in sensitivity.losses():
            found[part.rows.tensor] += loss / (count * WINDOW)
        return found

    def calibrate(
        self,
        tokens: list[int],
        treatments: list[_native.Treatment],
        is_low_effort: bool,
        weighs_tokens: bool,
        measures_cache: bool,
        is_resumed: bool,
        state_files: Sequence[Path],
        link: _native.Link,
    ) -> None:
        with self._working(link), ExitStack() as undo:
            windows = self._windows(tokens)
            vectors = self._treat(treatments, undo)
            surveyed = windows if is_low_effort else windows[::_SURVEYED_STEP]
            survey = self._survey(surveyed, link)
            curvature = Curvature(undo)
            if self._model.head and not is_low_effort:
                few = windows[_native.fisher_windows(len(windows))]
                with ExitStack() as measuring:
                    pass_ = CurvaturePass(self._subject, curvature, weighs_tokens, measuring)
                    self._backpropagate(windows if weighs_tokens else few, pass_, link)
            blocks = list(self._wiring.top_k)
            smoothing = Smoothing(self._wiring.folds(), blocks, vectors, survey, curvature)
            layers = Layers(
                self._subject, self._reached, survey, smoothing, curvature, state_files, link
            )
            if measures_cache and not is_resumed:
                # Smoothing has changed the values, and the first layer's results have all scales.
                layers.add_cache_ranges(self._cache_ranges(surveyed, link))
            saved = undo.enter_context(state_files[0].open("rb")) if is_resumed else None
            layers.begin(saved)
            if is_low_effort:
                layers.round_all()
                return
            size = max(_PASS_WINDOWS, -(-len(windows) // _MOST_BATCHES))
            batches = [{"input_ids": batch, "use_cache": False} for batch in windows.split(size)]
            layers.fit_all(batches, self._model.head, saved, undo)

    def _rounding_cache(self) -> AbstractContextManager[None]:
        keys = [each for each in self._keys if each.parts[0].rows.cache_rounding()]
        return _cache.watching(self._subject, keys, _cache.as_declared)

    def _treat(self, treatments: list[_native.Treatment], undo: ExitStack) -> dict[Tensor, Part]:
        """Gives every part its treatment. `undo` takes the smoothing back, for another output."""
        for projection in self._reached:
            for part in projection.parts:
                treatment = treatments[part.rows.tensor]
                is_whole = part.rows.tensor in self.description.tensors
                part.treatment = treatment if is_whole or not treatment.quantizes else None
                order = treatment.input_order(part.rows)
                part.input_order = torch.tensor(order, device=self._device) if order else None
            undo.callback(setattr, projection, "input_scales", None)
            undo.callback(setattr, projection, "output_scales", None)
        for vector in self._stored.vectors:
            undo.callback(vector.copy_, vector.clone())
        vectors = self._stored.vectors.items()
        return {vector: Part(rows, treatments[rows.tensor]) for vector, rows in vectors}

    def _survey(self, windows: Tensor, link: _native.Link) -> Survey:
        survey = Survey(list(self._wiring.top_k))
        with self._subject.using(survey):
            for hidden in self._passes(windows, link):
                if hidden is not None and self._model.head:
                    survey.add(self._model.head, hidden)
        return survey

    def _backpropagate(self, windows: Tensor, pass_: BackwardPass, link: _native.Link) -> None:
        """Makes a backward pass from the predictions, in a stage of its own."""
        batches, random = windows.split(_BATCH_WINDOWS), torch.Generator().manual_seed(0)
        link.start("measuring", 2 * len(batches) * self.description.layers)
        self._subject.after_layer = lambda: link.advance(1)
        for batch in batches:
            hidden = self._model.hidden_states(batch)
            assert hidden is not None
            gradients = []
            for rows in torch.arange(len(hidden), device=hidden.device).split(
                self._model.tile_len()
            ):
                tile = hidden.detach()[rows].requires_grad_()
                logits = self._model.logits(tile, pass_)
                signs = fisher_gradients(logits, random).mul_(rows[:, None] % WINDOW >= _UNSCORED)
                gradients += torch.autograd.grad(logits, tile, signs)
            pass_.backpropagate([hidden], [torch.cat(gradients)])
        self._subject.after_layer = lambda: None

    def _cache_ranges(self, windows: Tensor, link: _native.Link) -> dict[Projection, list[float]]:
        return _cache.ranges(self._subject, self._keys, lambda: list(self._passes(windows, link)))

    def _passes(self, windows: Tensor, link: _native.Link) -> Iterator[Tensor | None]:
        """Runs the model in a stage of its own, and gives what the head reads of each batch."""
        batches = windows.split(_SURVEY_WINDOWS)
        link.start("surveying", len(batches) * self.description.layers)
        self._subject.after_layer = lambda: link.advance(1)
        yield from map(self._model.hidden_states, batches)
        self._subject.after_layer = lambda: None

    def _describe(self) -> Description:
        rows = Counter[tuple[int, int]]()
        for part in (part for projection in self._reached for part in projection.parts):
            rows[part.rows.tensor, part.rows.stored_rows] += part.rows.shape[0]
        config = self._model.model.config.get_text_config()
        vocabulary_len = self._model.vocabulary_len or getattr(config, "vocab_size", 0)
        bos_token = getattr(config, "bos_token_id", None)
        return Description(
            device=str(self._device),
            layers=len(self._subject.layers.keys() & {p.layer for p in self._reached}),
            experts=sum(len(block.ups) for block in self._wiring.top_k),
            vocabulary_len=vocabulary_len,
            bos_token=bos_token if bos_token in range(vocabulary_len) else None,
            has_head=self._model.head is not None,
            tensors={tensor for (tensor, stored), count in rows.items() if count == stored},
        )

    def _windows(self, tokens: list[int], window_len: int = WINDOW) -> Tensor:
        return torch.tensor(tokens, device=self._device).view(-1, window_len)

    @contextmanager
    def _working(self, link: _native.Link | None, counts_layers: bool = False) -> Iterator[None]:
        """Sets torch up for a call, and names the layer in its errors."""
        subject = self._subject
        with ExitStack() as undo:
            for hook in ["tick", "after_layer"]:
                undo.callback(setattr, subject, hook, getattr(subject, hook))
            if link:
                subject.tick = lambda: link.advance(0)
                subject.after_layer = lambda: link.advance(int(counts_layers))
            undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self._threads)
            undo.enter_context(_quietly())
            undo.enter_context(torch.no_grad())
            subject.place = ""
            try:
                yield
            except Exception as error:
                raise _explained(error, subject.place, self._device) from error


def _explained(error: Exception, place: str, device: torch.device) -> Exception:
    """The library knows the kinds of error by these three classes."""
    where = f"in `{place}`: " if place else ""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return MemoryError(f"{where}out of memory on {device}; free some, or take another device")
    if isinstance(error, NonFinite):
        return ArithmeticError(f"{where}{error}")
    return (OSError if isinstance(error, OSError) else RuntimeError)(where + _brief(error))


def _brief(error: Exception) -> str:
    text = " ".join(str(error).split())[:400]
    return text if type(error) is ValueError else f"{type(error).__name__}: {text}"


def _device_named(name: str | None) -> torch.device:
    """By default the GPU, if there is one."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        probe = torch.ones(1, device=name)
        float(probe)
    except Exception as error:
        raise ValueError(f"torch cannot use the device `{name}`: {_brief(error)}") from error
    return probe.device


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers would draw bars of its own, and report the tensors that it has no use for."""
    logging = transformers.logging
    with ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield
