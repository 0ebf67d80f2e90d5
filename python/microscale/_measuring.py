"""The commands that write no checkpoint: inspect, check, compare, evaluate and formats."""

import json
from collections.abc import Iterable
from typing import Any, overload

from . import _native
from ._callbacks import ProgressOption, monitoring
from ._checkpoint import opened
from ._options import Device, Globs, StrPath, Text, file_or_documents, flags, listed
from ._reports import CandidateScores, Comparison, FormatScores, Health, Inspection, Score, read


def inspect(source: StrPath, *, filter: Globs = (), all: bool = False) -> Inspection:
    """A checkpoint's layout, formats, shapes and sizes, as `microscale inspect` shows them.

    `filter` takes only the tensors whose name or module matches a glob. `all` gives each a row of
    the printed table.

    >>> ms.inspect("fixtures/layouts/ct-mxfp4/model", filter="*.up_proj").bits_per_weight
    4.25
    """
    return read(Inspection, _native.inspect(opened(source), flags(all=all, filter=listed(filter))))


def check(
    source: StrPath,
    *,
    all: bool = False,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Health:
    """Tells whether a checkpoint is sound, with no original at hand, as `microscale check` does.

    Damage is reported, not raised, unless the headers give it away. `all` prints every finding.

    >>> ms.check("fixtures/layouts/ct-mxfp4/model").is_sound
    True
    """
    with monitoring(progress, threads) as callbacks:
        return read(Health, _native.check(opened(source), all, callbacks))


def compare(
    reference: StrPath,
    candidate: StrPath,
    *,
    filter: Globs = (),
    all: bool = False,
    html: StrPath | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Comparison:
    """The error of each tensor against a reference, as `microscale compare` shows it.

    `html` also writes a page, which `force` may replace. The rest is as for `inspect`.

    >>> comparison = ms.compare("fixtures/models/llama", "fixtures/layouts/ct-mxfp4/model")
    >>> 17 < comparison.error.snr_db < 20
    True
    """
    options = flags(all=all, filter=listed(filter), html=html, force=force and html is not None)
    with monitoring(progress, threads) as callbacks:
        original, judged = opened(reference), opened(candidate)
        # Two adapters are compared as they are.
        if not judged.is_adapter:
            original = original.whole_model()
        shown = _native.compare(original, judged, options, callbacks)
    return read(Comparison, shown)


@overload
def evaluate(
    reference: StrPath,
    candidate: StrPath,
    *,
    text: Text | None = None,
    answers: bool = False,
    prompts: Text | None = None,
    windows: int | None = None,
    window_len: int = 512,
    device: Device = None,
    trust_remote_code: bool = False,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Score: ...


@overload
def evaluate(
    reference: StrPath,
    candidate: list[StrPath] | tuple[StrPath, ...],
    *,
    text: Text | None = None,
    answers: bool = False,
    prompts: Text | None = None,
    windows: int | None = None,
    window_len: int = 512,
    device: Device = None,
    trust_remote_code: bool = False,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> CandidateScores: ...


@overload
def evaluate(
    reference: StrPath,
    *,
    formats: str | Iterable[str],
    dynamic_activations: bool = False,
    text: Text | None = None,
    answers: bool = False,
    prompts: Text | None = None,
    windows: int | None = None,
    window_len: int = 512,
    device: Device = None,
    trust_remote_code: bool = False,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> FormatScores: ...


def evaluate(
    reference: StrPath,
    candidate: StrPath | list[StrPath] | tuple[StrPath, ...] | None = None,
    *,
    formats: str | Iterable[str] | None = None,
    dynamic_activations: bool = False,
    text: Text | None = None,
    answers: bool = False,
    prompts: Text | None = None,
    windows: int | None = None,
    window_len: int = 512,
    device: Device = None,
    trust_remote_code: bool = False,
    threads: int | None = None,
    progress: ProgressOption = None,
) -> Score | CandidateScores | FormatScores:
    """Measures a language model's perplexity and KL divergence, as `microscale eval` does.

    It judges a `candidate`, a list of them, or else the reference rounded to each of `formats`, on
    the first `windows` (8) of `text`: a file, or a list of documents. Without one, the reference
    samples its own. With `dynamic_activations`, the formats round the layers' inputs too.

    With `answers`, it scores the reference's answers to 32 built-in prompts, or to the first
    `windows` (32) of `prompts`: a file, or a list of questions. The score's `answers` then tell how
    many of each model's own do not end within `window_len` tokens, or loop.
    `device` and `trust_remote_code` are as for `quantize_checkpoint`.

    >>> reference, text = "fixtures/models/llama", "fixtures/text.txt"
    >>> ms.evaluate(reference, "fixtures/layouts/ct-mxfp8/model", text=text, windows=1).kl < 0.1
    True
    >>> four, eight = ms.evaluate(reference, formats=["mxfp4", "mxint8"], windows=1).formats
    >>> four.output_bytes < eight.output_bytes and four.kl > eight.kl
    True
    """
    names = [name for names in listed(formats or ()) for name in names.split(",")]
    if (candidate is None) == (not names):
        raise ValueError("evaluate takes either a candidate or formats")
    if dynamic_activations and not names:
        raise ValueError("dynamic_activations is for formats; a candidate declares its own")
    text, documents = file_or_documents(text)
    prompts, questions = file_or_documents(prompts)
    documents = documents if questions is None else questions
    options = flags(
        text=text,
        answers=answers,
        prompts=prompts,
        windows=windows,
        window_len=window_len,
        device=device,
        trust_remote_code=trust_remote_code,
    )
    with monitoring(progress, threads) as callbacks:
        if candidate is None:
            source = opened(reference).whole_model()
            shown = _native.evaluate_formats(
                source, names, dynamic_activations, options, documents, callbacks
            )
            return read(FormatScores, shown)
        original = opened(reference).whole_model()
        if isinstance(candidate, list | tuple):
            several = [opened(path).whole_model() for path in candidate]
            shown = _native.evaluate_candidates(original, several, options, documents, callbacks)
            return read(CandidateScores, shown)
        judged = opened(candidate).whole_model()
        return read(Score, _native.evaluate(original, judged, options, documents, callbacks))


def formats(name: str | None = None) -> dict[str, Any]:
    """All number types and formats, or one with every code, as `microscale formats` shows them.

    >>> ms.formats("e2m3")["max"], ms.formats("nvfp4")["block_len"]
    (7.5, 16)
    """
    return dict(json.loads(_native.formats(name)))
