"""What the commands return: the fields of their `--json`, typed. `print` shows their text."""

import functools
import json
import math
import types
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, TypeVar, get_args, get_origin

_Outcome = TypeVar("_Outcome", bound="_Printable")


@dataclass(frozen=True, kw_only=True)
class _Printable:
    _text: str = field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        return self._text or repr(self)

    def _repr_pretty_(self, printer: Any, is_cyclic: bool) -> None:
        printer.text(str(self))


@dataclass(frozen=True, kw_only=True)
class ErrorStats:
    """The error of some values. `snr_db` is infinite without any, and about 6 for each bit."""

    snr_db: float
    rmse: float
    max_error: float


@dataclass(frozen=True, kw_only=True)
class EngineReport:
    """An engine that runs the output right. Unless it `was_run`, only its code was checked."""

    name: str
    was_run: bool
    load_option: str | None
    command: str
    #: For a server, how it runs the output on each GPU, such as `as-declared` on `hopper`.
    gpus: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class TensorReport:
    """What became of one tensor. `kept` says why it stays dense, and `kept_code` is stable."""

    name: str
    shape: tuple[int, ...]
    format: str | None
    scale_rule: str | None
    bytes: int
    kept: str | None
    kept_code: str | None
    error: ErrorStats | None


@dataclass(frozen=True, kw_only=True)
class Report(_Printable):
    """What a conversion wrote, or would write. `total_bytes` counts all files, not only weights."""

    output: str
    mmproj: str | None
    layout: str
    loaded_by: list[str]
    engines: list[EngineReport]
    max_tensor_parallelism: int | None
    gpu_flags: str | None
    next_command: str
    source_bytes: int
    output_bytes: int
    total_bytes: int
    target_bytes: int | None
    bits_per_weight: float
    quantized_share: float
    calibrated: bool
    error: ErrorStats | None
    warnings: list[str]
    warning_codes: list[str]
    copied_files: list[str]
    skipped_files: list[str]
    copied_components: list[str]
    tensors: list[TensorReport] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class TensorInspection:
    name: str
    shape: tuple[int, ...]
    encoding: str
    format: str | None
    block_axis: int | None
    weights: int
    bytes: int
    bits_per_weight: float


@dataclass(frozen=True, kw_only=True)
class Inspection(_Printable):
    """A checkpoint's layout, formats, shapes and sizes."""

    layout: str
    weights: int
    bytes: int
    bits_per_weight: float
    tensors: list[TensorInspection] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One fault of a checkpoint. Its `code` is stable, and its `message` is for people."""

    code: str
    file: str
    tensor: str | None
    message: str


@dataclass(frozen=True, kw_only=True)
class Health(_Printable):
    """What `check` found in so many `tensors`. What is unusual but may be meant is a warning."""

    tensors: int
    damage: list[Finding]
    warnings: list[Finding]

    @property
    def is_sound(self) -> bool:
        return not self.damage


@dataclass(frozen=True, kw_only=True)
class TensorComparison:
    """One tensor's error, and the share of the reference's values that its blocks cannot hold."""

    name: str
    shape: tuple[int, ...]
    format: str | None
    encoding: str
    bytes: int
    error: ErrorStats
    clipped_share: float


@dataclass(frozen=True, kw_only=True)
class CodeUsage:
    """How often each element code and each scale code occurs, and how many values were clipped."""

    elements: list[int]
    scales: list[int]
    clipped: int


@dataclass(frozen=True, kw_only=True)
class Comparison(_Printable):
    """The error of a candidate against its reference, and its `usage` of each format."""

    error: ErrorStats
    tensors: list[TensorComparison] = field(repr=False)
    only_in_reference: list[str]
    only_in_candidate: list[str]
    usage: dict[str, CodeUsage] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class AnswerCounts:
    """Of so many answers by each model, those that do not end, and those that loop."""

    count: int
    unended_original: int
    unended: int
    looping_original: int
    looping: int


@dataclass(frozen=True, kw_only=True)
class Score(_Printable):
    """Both perplexities, the KL divergence in nats, and the share of equal top predictions."""

    ppl_original: float
    ppl_original_stderr: float
    ppl: float
    ppl_stderr: float
    kl: float
    kl_stderr: float
    kl_p99: float
    top1: float
    top1_stderr: float
    predictions: int
    answers: AnswerCounts | None


@dataclass(frozen=True, kw_only=True)
class FormatScore(Score):
    """What quantizing to one format would give."""

    format: str
    layout: str
    output_bytes: int
    bits_per_weight: float


@dataclass(frozen=True, kw_only=True)
class FormatScores(_Printable):
    formats: list[FormatScore]


@dataclass(frozen=True, kw_only=True)
class CandidateScore(Score):
    """The size and the score of one of several candidates."""

    candidate: str
    bytes: int
    bits_per_weight: float


@dataclass(frozen=True, kw_only=True)
class CandidateScores(_Printable):
    candidates: list[CandidateScore]


def read(kind: type[_Outcome], shown: dict[str, str]) -> _Outcome:
    """`shown` has the command's `json` and its `text`."""
    outcome: _Outcome = _typed(kind, json.loads(shown["json"]) | {"_text": shown["text"]})
    return outcome


def _typed(kind: Any, value: Any) -> Any:
    # JSON has null for whatever is not finite.
    if kind is ErrorStats and value["snr_db"] is None and value["rmse"] == 0:
        return ErrorStats(snr_db=math.inf, rmse=0.0, max_error=0.0)
    if value is None:
        return math.nan if kind is float else "" if kind is str else None
    origin, arguments = _parts_of(kind)
    if origin is types.UnionType:
        return _typed(arguments[0], value)
    if origin is dict:
        return {key: _typed(arguments[1], item) for key, item in value.items()}
    if origin is not None:
        return origin(_typed(arguments[0], item) for item in value)
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{f.name: _typed(f.type, value.get(f.name)) for f in fields(kind)})
    return value


@functools.cache
def _parts_of(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)
