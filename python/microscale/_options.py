"""The keywords of the commands, as the native module takes them."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from ._native import Tensor

StrPath: TypeAlias = str | os.PathLike[str]
#: Bytes, or a text such as `"85MB"` or `"4.5GiB"`.
Size: TypeAlias = int | str
#: One glob, or several.
Globs: TypeAlias = str | Iterable[str]
#: A format for each glob, or `None` to keep; or else the command's `"GLOB=FORMAT"` texts.
Formats: TypeAlias = Mapping[str, str | None] | Globs
#: A file of plain text or JSON Lines, or a list of documents.
Text: TypeAlias = StrPath | Iterable[str]


@dataclass(frozen=True)
class Target:
    out: StrPath
    layout: str | None = None
    force: bool = False
    resume: bool = False
    max_shard_size: Size | None = None

    @property
    def shard_size(self) -> str | None:
        return None if self.max_shard_size is None else str(self.max_shard_size)


@dataclass(frozen=True)
class Calibration:
    text: Text | None
    text_only: bool
    windows: int | None
    seed: int


@dataclass(frozen=True)
class Recipe:
    format: str | None
    file: StrPath | None = None
    scale_rule: str | None = None
    patterns: list[tuple[str, str | None]] = field(default_factory=list)
    tensors: list[tuple[str, Tensor]] = field(default_factory=list)
    target_size: str | None = None
    dtype: str | None = None
    dynamic_activations: bool = False
    calibration: Calibration | None = None


@dataclass(frozen=True)
class Evaluation:
    text: Text | None
    windows: int
    window_len: int


@dataclass(frozen=True)
class Listing:
    all: bool
    globs: list[str]


@dataclass(frozen=True)
class RareOptions:
    overflow: str
    position: int
    scales: object
    factor: float


def listed(texts: Globs) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def text_of(text: Text | None) -> Text | None:
    return text if text is None or isinstance(text, str | os.PathLike) else list(text)


def patterns(formats: Formats, keep: Globs) -> list[tuple[str, str | None]]:
    """The last that matches wins."""
    given = formats.items() if isinstance(formats, Mapping) else map(_split, listed(formats))
    chosen = [(glob, None if format == "keep" else format) for glob, format in given]
    return [*chosen, *((glob, None) for glob in listed(keep))]


def _split(pattern: str) -> tuple[str, str]:
    glob, sign, format = pattern.rpartition("=")
    if not sign:
        raise ValueError(f"{pattern!r} is not GLOB=FORMAT")
    return glob, format


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 0:
            raise ValueError(f"{name} cannot be {count}")
