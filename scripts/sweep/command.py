"""The Python package's command, for families that the binary cannot run."""

import json
import multiprocessing
import os
import sys
import tempfile
from typing import IO, Any

from microscale import _native
from tools import Refused, microscale


def in_any_family(*arguments: object) -> Any:
    try:
        return microscale(*arguments)
    except Refused as refusal:
        if "pip install" not in str(refusal):
            raise
    with tempfile.TemporaryFile("w+") as report, tempfile.TemporaryFile("w+") as errors:
        words = ["microscale", *map(str, arguments), "--json"]
        # A new interpreter would spend seconds on importing torch and transformers.
        child = multiprocessing.get_context("fork").Process(
            target=_run, args=(words, report, errors)
        )
        child.start()
        child.join()
        for stream in [report, errors]:
            stream.seek(0)
        if child.exitcode:
            raise (Refused if child.exitcode == 1 else RuntimeError)(errors.read())
        return json.load(report)


def _run(words: list[str], report: IO[str], errors: IO[str]) -> None:
    os.dup2(report.fileno(), 1)
    os.dup2(errors.fileno(), 2)
    sys.exit(_native.main(words))
