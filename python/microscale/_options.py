"""Turning Python keywords into command-line flags, which the Rust side parses."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

StrPath: TypeAlias = str | os.PathLike[str]
#: Bytes, or a text such as `"85MB"` or `"4.5GiB"`.
Size: TypeAlias = int | str
#: A `torch.device`, or its name.
Device: TypeAlias = object
#: One glob, or several.
Globs: TypeAlias = str | Iterable[str]
#: A format for each glob, or `None` to keep; or else the command's `"GLOB=FORMAT"` texts.
Formats: TypeAlias = Mapping[str, str | None] | Globs
#: A file of plain text or JSON Lines, or a list of documents.
Text: TypeAlias = StrPath | Iterable[str]


@dataclass(frozen=True)
class RareOptions:
    overflow: str
    position: int
    scales: object
    factor: float


def listed(texts: Globs) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts)


def flags(out: StrPath | None = None, /, **keywords: object) -> list[str]:
    """Keywords as the command's flags, so that only its parser knows their meanings and limits."""
    words = []
    for keyword, given in keywords.items():
        flag = "--" + keyword.replace("_", "-")
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                words.append(flag)
            elif value is not None and value is not False:
                words.append(
                    f"{flag}={os.fspath(value) if isinstance(value, os.PathLike) else value}"
                )
    return words if out is None else [*words, "--", os.fspath(out)]


def file_or_documents(text: Text | None) -> tuple[StrPath | None, list[str] | None]:
    """The value of a text's flag, and its documents if it is no file."""
    if text is None or isinstance(text, str | os.PathLike):
        return text, None
    return "documents", list(text)


def patterns(formats: Formats, keep: Globs) -> list[str]:
    """The values of `--set`, of which the last that matches wins."""
    if isinstance(formats, Mapping):
        formats = [f"{glob}={format or 'keep'}" for glob, format in formats.items()]
    return [*listed(formats), *(f"{glob}=keep" for glob in listed(keep))]


def check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 0:
            raise ValueError(f"{name} cannot be {count}")
