"""Each engine's check of one output. It raises if the engine fails or computes something else."""

import contextlib
import functools
import gc
import io
import multiprocessing
import os
import shlex
import subprocess
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import entry_points
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.utils import load_model

from sweep import llama_cpp, servers, sglang_loader, vllm_loader
from sweep.reference import Reference, Wrong, check_outputs, relative_error, weights_of
from sweep.tiny import TOKENS, outputs

# On a CPU, MLX would run a C++ compiler for every fused operation.
mx.disable_compile()
#: An entry of a report's `engines`.
Engine = dict[str, Any]


def in_transformers(output: Path, engine: Engine, reference: Reference) -> None:
    """The line is Python's to run, and leaves the model that is then checked."""
    _, _, code = shlex.split(engine["command"])
    variables: dict[str, Any] = {}
    exec(code, variables)
    model = variables["model"]
    found = outputs(model)
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    is_evaluated = reference.rounds_inputs and is_causal
    if not is_evaluated:
        # transformers rounds NVFP4's scales to bf16, and a deep model makes more of that.
        check_outputs(reference.outputs_in_bf16, found, 0.1)
    expected = weights_of(reference.model)
    for name, found in weights_of(model).items():
        if name in expected and not relative_error(expected[name], found) < 2**-7:
            raise Wrong(f"{name} is loaded as something else")
    if is_evaluated:
        reference.check_evaluation(model)


def in_mlx_lm(output: Path, engine: Engine, reference: Reference) -> None:
    words = shlex.split(engine["command"])
    if words[0] == "python":
        exec(words[2], {})
    else:
        with patch.object(sys, "argv", words), contextlib.redirect_stdout(io.StringIO()):
            entry_points(group="console_scripts")[words[0]].load()()
    model = load_model(output)[0]
    model.set_dtype(mx.float32)
    check_outputs(reference.outputs, torch.tensor(np.array(model(mx.array([TOKENS]))))[0], 0.02)


def in_llama_cpp(output: Path, engine: Engine, reference: Reference) -> None:
    answers = llama_cpp.answers(output, tokens=TOKENS)
    if not reference.needs_newer_llama_cpp:
        command = f"{engine['command']} -t 1"
        subprocess.run(command, shell=True, check=True, capture_output=True, timeout=120)
    for logits in answers.values():
        # It rounds activations to eight bits, which sends some tokens to other experts.
        tolerance = max(0.06, 1.5 * reference.error_of_eight_bit_inputs)
        check_outputs(reference.outputs, torch.tensor(logits), tolerance)


@functools.cache
def process_of(engine: str) -> ProcessPoolExecutor:
    """vLLM and SGLang change transformers as they are imported, so each has its own."""
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_process)
    # A worker waits for its children as it exits, and runs no `atexit` handlers.
    Finalize(pool, pool.shutdown, exitpriority=100)
    return pool


def prepare_process() -> None:
    # Importing an engine makes millions of objects that stay.
    gc.set_threshold(100_000)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def sendable(check: Callable[..., None], *arguments: Any) -> None:
    """Not all of a server's errors can be sent to another process."""
    try:
        check(*arguments)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise Wrong(f"{error!r} in {Path(place.filename).name}:{place.lineno}") from None


def claim_of(output: Path, engine: Engine, reference: Reference) -> servers.Claim:
    stated = engine["gpus"], engine["command"]
    return servers.Claim(output, reference.folder, reference.has_dynamic_activations, *stated)


def in_vllm(output: Path, engine: Engine, reference: Reference) -> None:
    claim = claim_of(output, engine, reference)
    process_of("vLLM").submit(sendable, vllm_loader.check, claim).result()


def in_sglang(output: Path, engine: Engine, reference: Reference) -> None:
    claim = claim_of(output, engine, reference)
    for gpu in claim.gpus:
        process_of(f"SGLang on {gpu}").submit(sendable, sglang_loader.check, claim, gpu).result()


CHECKS: dict[str, Callable[[Path, Engine, Reference], None]] = {
    "transformers": in_transformers,
    "vLLM": in_vllm,
    "SGLang": in_sglang,
    "mlx-lm": in_mlx_lm,
    "llama.cpp": in_llama_cpp,
}
