"""Running microscale and the other programs that the scripts need."""

import functools
import json
import os
import resource
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download


class Refused(Exception):
    """microscale said why it will not do something."""


def run(*command: object) -> str:
    """Everything that a command prints. A failure shows it."""
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done.stdout + done.stderr


@functools.cache
def binary() -> str:
    """The one that MICROSCALE names, or else a fresh release build."""
    if "MICROSCALE" not in os.environ:
        run("cargo", "build", "--release")
    return os.environ.get("MICROSCALE", "target/release/microscale")


def microscale(*arguments: object) -> Any:
    done = subprocess.run(
        [binary(), *map(str, arguments), "--json"], capture_output=True, text=True
    )
    if done.returncode:
        raise (Refused if done.returncode == 1 else RuntimeError)(done.stderr)
    return json.loads(done.stdout)


def cpu_seconds() -> float:
    """Those of all programs that have been run."""
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def kept(file: Path, measure: Callable[[], Any]) -> Any:
    """What `measure` gives, or gave in an earlier run."""
    if not file.exists():
        file.write_text(json.dumps(measure()))
    return json.loads(file.read_text())


def download(model: str) -> Path:
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
