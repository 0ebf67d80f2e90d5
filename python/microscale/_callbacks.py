"""The thread count, and the progress bars and callbacks of long calls."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TextIO, TypeAlias

from . import _native


@dataclass(frozen=True)
class Progress:
    """How far a long call has come. Each stage counts from zero, in units of its own."""

    stage: str
    done: int
    total: int


#: `None` draws a bar in a terminal or a notebook, `True` anywhere, and `False` nowhere. A function
#: is called instead, on the calling thread; if it raises, the work is cancelled.
ProgressOption: TypeAlias = bool | Callable[[Progress], object] | None


def set_num_threads(count: int) -> None:
    """Sets the threads of all later calls that name no number. No result depends on it."""
    _native.set_num_threads(_checked(count))


def get_num_threads() -> int:
    """The threads that calls use: one for each core, unless `RAYON_NUM_THREADS` says otherwise."""
    return _native.get_num_threads()


@dataclass(frozen=True)
class Callbacks:
    """The thread count and the progress callback of one native call."""

    threads: int | None
    show: Callable[[str, int, int], object] | None


@contextmanager
def monitoring(progress: ProgressOption, threads: int | None = None) -> Iterator[Callbacks]:
    if threads is not None:
        _checked(threads)
    if callable(progress):
        show = progress
        yield Callbacks(threads, lambda *fields: show(Progress(*fields)))
        return
    # A notebook shows standard error as if something had gone wrong.
    in_notebook = "ipykernel" in sys.modules
    stream = sys.stdout if in_notebook else sys.stderr
    if progress is None:
        progress = in_notebook or (stream is not None and stream.isatty())
    if not progress:
        yield Callbacks(threads, None)
        return
    bar = _Bar(stream)
    try:
        yield Callbacks(threads, bar.show)
    finally:
        bar.draw("")


def _checked(threads: int) -> int:
    if threads < 1:
        raise ValueError(f"the number of threads is at least 1, not {threads}")
    return threads


class _Bar:
    WIDTH = 30

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.line = ""
        self.stage = ""
        self.started = time.monotonic()

    def show(self, stage: str, done: int, total: int) -> None:
        if stage != self.stage:
            self.stage, self.started = stage, time.monotonic()
        share = min(done / max(total, 1), 1.0)
        line = f"{stage:12} [{'#' * int(share * self.WIDTH):{self.WIDTH}}] {share:4.0%}"
        if share > 0:
            minutes, seconds = divmod(int((time.monotonic() - self.started) * (1 / share - 1)), 60)
            line += f", {minutes}:{seconds:02} left"
        self.draw(line[: shutil.get_terminal_size().columns - 1])

    def draw(self, line: str) -> None:
        if line != self.line:
            print(
                f"\r{line:{len(self.line)}}", end="" if line else "\r", file=self.stream, flush=True
            )
            self.line = line
