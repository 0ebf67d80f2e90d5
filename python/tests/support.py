import json
import shlex
import subprocess
import sys
from pathlib import Path

import torch
import transformers

LLAMA = "fixtures/models/llama"
PACKED_LLAMA = "fixtures/layouts/ct-mxfp4/model"
UP = "model.layers.0.mlp.up_proj.weight"


def contents(path):
    if path.is_file():
        return path.read_bytes()
    return {entry.name: contents(entry) for entry in Path(path).iterdir()}


def run_next_line(report):
    """The variables that the summary's line of Python leaves."""
    program, flag, code = shlex.split(report.next_command)
    assert (program, flag) == ("python", "-c")
    variables = {}
    exec(code, variables)
    return variables


def run_command(*words):
    return subprocess.run(
        [sys.executable, "-m", "microscale", *map(str, words)], capture_output=True, text=True
    )


def command_json(*words):
    return json.loads(run_command(*words, "--json").stdout)


def dense_model(path, kind=transformers.AutoModelForCausalLM):
    return kind.from_pretrained(path, dtype=torch.float32)


def tokens(count=2, length=48):
    return torch.randint(3, 60, (count, length))
