"""Measures the figures of docs/python.md, after `scripts/run pip install -e .`.

Usage: scripts/run from_python CALIBRATION_TEXT TEST_TEXT [PART...]
The parts are arrays, embeddings, speech, language and tokens. Speech needs espeak-ng.
"""

import copy
import io
import subprocess
import sys
import tempfile
import time
import timeit
import wave
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional

import microscale as ms
from microscale.torch import calibrate, load, pack
from tools import print_table


@dataclass(frozen=True)
class Texts:
    seen: Path
    unseen: Path


def sentences(text: Path, count: int) -> list[str]:
    """From all over a text."""
    found = [entry.strip() for entry in text.read_text().split(" . ") if 60 < len(entry) < 200]
    found = [entry for entry in found if "\n" not in entry and "<unk>" not in entry]
    return found[:: len(found) // count][:count]


def best(call: Callable[[], object], number: int = 1) -> float:
    return min(timeit.repeat(call, number=number, repeat=9)) / number


def arrays(_: Texts) -> None:
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    ms.set_num_threads(1)
    large, block = torch.randn(8192, 8192).bfloat16(), torch.randn(32)
    theirs = partial(torch.compile(to_mx), large, torch.float4_e2m1fn_x2, 32)
    (scales, elements), ours = theirs(), ms.quantize(large)
    assert np.array_equal(ours.elements, elements)
    assert np.array_equal(ours.scales, scales.view(torch.uint8))
    rows = [
        ["8192 x 8192 in bf16", f"{best(partial(ms.quantize, large)) * 1e3:.1f} ms"],
        ["The same by compiled torchao", f"{best(theirs) * 1e3:.1f} ms"],
    ]
    for name, values in [("torch", block.bfloat16()), ("numpy", block.numpy())]:
        rows.append(
            [f"One block of {name}", f"{best(partial(ms.quantize, values), 10_000) * 1e6:.1f} µs"]
        )
    print_table(["To MXFP4 on one thread", "Time"], rows)
    torch.set_num_threads(threads)
    ms.set_num_threads(threads)


def judge(model: Any, batches: list[Any], loss: Callable[[Any], float]) -> None:
    started = time.perf_counter()
    tensors = calibrate(model, batches)
    seconds = time.perf_counter() - started
    with torch.no_grad():
        losses = [loss(pack(copy.deepcopy(model), tensors=entry)) for entry in [None, tensors]]
    row = [model.name_or_path, *(f"{entry:.4f}" for entry in losses), f"{seconds:.0f}"]
    print_table(["Model", "Rounded", "Calibrated", "Seconds"], [row])


def embeddings(texts: Texts) -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name)
    encode = partial(
        transformers.AutoTokenizer.from_pretrained(name), padding=True, return_tensors="pt"
    )
    seen, unseen = sentences(texts.seen, 256), encode(sentences(texts.unseen, 128))

    def embed(model: Any) -> torch.Tensor:
        return (model(**unseen).last_hidden_state * unseen.attention_mask[..., None]).sum(1)

    def loss(candidate: Any) -> float:
        return float(1 - functional.cosine_similarity(embed(candidate), embed(model)).mean())

    judge(model, [encode(seen[start : start + 32]) for start in range(0, len(seen), 32)], loss)


def spoken(sentence: str) -> np.ndarray:
    """At 16 kHz."""
    with wave.open(
        io.BytesIO(subprocess.check_output(["espeak-ng", "--stdout", "--", sentence]))
    ) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        times = np.arange(0, len(samples), file.getframerate() / 16000)
    return np.interp(times, np.arange(len(samples)), samples)


def speech(texts: Texts) -> None:
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.WhisperProcessor.from_pretrained(
        name, language="en", task="transcribe"
    )

    def batches(text: Path, count: int) -> list[dict[str, torch.Tensor]]:
        found = sentences(text, 2 * count)
        clips = [
            f"{first}. {second}." for first, second in zip(found[::2], found[1::2], strict=True)
        ]
        heard = [
            processor(spoken(entry), sampling_rate=16000, return_tensors="pt") for entry in clips
        ]
        return [
            {
                **features,
                "decoder_input_ids": processor.tokenizer(entry, return_tensors="pt").input_ids,
            }
            for features, entry in zip(heard, clips, strict=True)
        ]

    unseen = batches(texts.unseen, 8)
    judge(model, batches(texts.seen, 16), lambda candidate: divergence(model, candidate, unseen))


def divergence(reference: Any, candidate: Any, batches: list[Any]) -> float:
    each = []
    for batch in batches:
        expected, found = (
            entry(**batch).logits.log_softmax(-1) for entry in [reference, candidate]
        )
        each.append((expected.exp() * (expected - found)).sum(-1).flatten())
    return float(torch.cat(each).mean())


def language(texts: Texts) -> None:
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        texts.seen.read_text(), return_tensors="pt"
    )
    windows = tokens.input_ids.split(512, dim=1)[:-1]
    started = time.perf_counter()
    tensors = calibrate(
        model, [{"input_ids": entry} for entry in windows[:: len(windows) // 16][:16]]
    )
    seconds = time.perf_counter() - started
    with tempfile.TemporaryDirectory() as folder:
        ms.quantize_checkpoint(name, f"{folder}/out", tensors=tensors)
        calibrated = ms.evaluate(name, f"{folder}/out", text=texts.unseen).kl
    rounded = ms.evaluate(name, formats="mxfp4", text=texts.unseen).formats[0].kl
    row = [name, f"{rounded:.4f}", f"{calibrated:.4f}", f"{seconds:.0f}"]
    print_table(["Model", "Rounded", "Calibrated", "Seconds"], [row])


def generate(name: str, loader: Callable[..., Any], source: str, dtype: torch.dtype) -> list[str]:
    model, count = loader(source, dtype=dtype), 48
    prompt = torch.arange(100, 116)[None]
    call = partial(
        model.generate, prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False
    )
    seconds = min(timeit.repeat(call, number=1, repeat=3))
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return [name, f"{count / seconds:.1f}", f"{int(peak) * 1024 / 1e6:.0f}"]


def tokens(_: Texts) -> None:
    name, rows = "HuggingFaceTB/SmolLM2-360M-Instruct", []
    with tempfile.TemporaryDirectory() as folder:
        ms.quantize_checkpoint(name, f"{folder}/out")
        for arguments in [
            (
                "transformers, bf16",
                transformers.AutoModelForCausalLM.from_pretrained,
                name,
                torch.bfloat16,
            ),
            ("`load`, MXFP4", load, f"{folder}/out", torch.bfloat16),
        ]:
            # Each has a process of its own, whose peak of memory counts.
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                rows.append(pool.submit(generate, *arguments).result())
    print_table([name, "Tokens a second", "Peak memory, MB"], rows)


def main(seen: str, unseen: str, *names: str) -> None:
    parts = {entry.__name__: entry for entry in [arrays, embeddings, speech, language, tokens]}
    for name in names or parts:
        parts[name](Texts(Path(seen), Path(unseen)))


if __name__ == "__main__":
    main(*sys.argv[1:])
