"""Writes two sets of texts: `tuning`, to choose defaults by, and `report`, for the docs' figures.

Each has a text to calibrate on, and prose, code, chat and a second language to score. It needs
Debian's apt-get, for the translated manuals.
Usage: scripts/run texts WIKITEXT_VALIDATION WIKITEXT_TEST FOLDER
"""

import gzip
import importlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import transformers

from tools import run

#: The files that are scored, by their kind.
SCORED = {
    "Prose": "prose.txt",
    "Code": "code.txt",
    "Chat": "chat.jsonl",
    "Second language": "language.txt",
}
EXCERPTS, EXCERPT_LEN = 16, 1500
ASSISTANT = "HuggingFaceTB/SmolLM2-360M-Instruct"
#: The two sets take them in turn.
SUBJECTS = [
    *["tides", "compound interest", "sourdough", "vaccines", "binary search", "the Silk Road"],
    *["sleep", "volcanoes", "jazz", "rent contracts", "bicycle brakes", "prime numbers"],
]
REQUESTS = [
    "What do people often get wrong about {}?",
    "Write a short dialogue in which a teacher and a pupil talk about {}.",
    "I have to give a talk on {} tomorrow, and I am nervous. How should I prepare?",
    "Write a Python program that quizzes me on {}.",
]


def excerpts(text: str) -> str:
    """Pieces from all over it, since only the first windows of a file are scored."""
    starts = [(index + 1) * len(text) // (EXCERPTS + 1) for index in range(EXCERPTS)]
    pieces = [text[start : start + EXCERPT_LEN] for start in starts[::2] + starts[1::2]]
    return "\n\n".join(pieces)


def code(*modules: str) -> str:
    return "".join(inspect.getsource(importlib.import_module(module)) for module in modules)


def manual(package: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["apt-get", "download", package], cwd=folder, check=True)
        run("dpkg", "--extract", *Path(folder).glob("*.deb"), folder)
        text = gzip.decompress(next(Path(folder).rglob("*.txt.gz")).read_bytes()).decode()
    # Its tables and margins would be most of the tokens.
    return re.sub(r"[-+|\s]{2,}", " ", text)


def chat(subjects: list[str]) -> str:
    """An assistant's greedy answers. A model without a chat template reads a record's `text`."""
    asked = [request.format(subject) for subject in subjects for request in REQUESTS]
    assistant = transformers.pipeline("text-generation", ASSISTANT, dtype="float32")
    assistant.tokenizer.padding_side = "left"
    prompts = [[{"role": "user", "content": question}] for question in asked]
    records = []
    for (reply,) in assistant(prompts, max_new_tokens=256, do_sample=False, batch_size=len(asked)):
        messages = reply["generated_text"]
        text = "\n".join(f"{turn['role'].title()}: {turn['content']}" for turn in messages)
        records.append(json.dumps({"messages": messages, "text": text}))
    return "\n".join(records)


def write(folder: Path, calibration: str, texts: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in [("calibration.txt", calibration), *zip(SCORED.values(), texts, strict=True)]:
        (folder / name).write_text(text, "utf-8")


def main(validation_file: str, test_file: str, folder: str) -> None:
    validation, test = (Path(file).read_text("utf-8") for file in [validation_file, test_file])
    cut = len(validation) * 4 // 5
    tuning = [
        excerpts(validation[cut:]),
        excerpts(code("argparse", "tarfile", "statistics")),
        chat(SUBJECTS[::2]),
        excerpts(manual("debian-faq-fr")),
    ]
    report = [
        excerpts(test),
        excerpts(code("asyncio.base_events", "http.client", "ipaddress", "zipfile")),
        chat(SUBJECTS[1::2]),
        excerpts(manual("debian-reference-de")),
    ]
    write(Path(folder, "tuning"), validation[:cut], tuning)
    write(Path(folder, "report"), validation, report)


if __name__ == "__main__":
    main(*sys.argv[1:])
