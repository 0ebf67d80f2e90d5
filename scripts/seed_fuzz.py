"""Fills fuzz/corpus from the fixtures. Usage: scripts/run seed_fuzz."""

import io
import json
from collections.abc import Iterator
from pathlib import Path

import sentencepiece
from safetensors import safe_open
from tokenizers import SentencePieceBPETokenizer

from sweep.tokens import TEKKEN
from tools import microscale

LLAMA = Path("fixtures/models/llama")
TEXT = "fixtures/text.txt"
TOKENS = 288


def add(target: str, name: str, *parts: bytes) -> None:
    folder = Path("fuzz/corpus", target)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(b"\xff".join(parts))


def json_in(file: Path) -> bytes:
    return file.read_bytes() if file.exists() else b"{}"


def vocabularies() -> Iterator[tuple[str, bytes]]:
    """One of each kind, small enough for the Llama."""
    yield "tokenizer.json", (LLAMA / "tokenizer.json").read_bytes()

    pieces = SentencePieceBPETokenizer()
    pieces.train([TEXT], vocab_size=64, show_progress=False)
    yield "tokenizer.json", pieces.to_str().encode()

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=TEXT, model_writer=model, model_type="bpe", vocab_size=64, minloglevel=2,
        normalization_rule_name="identity", remove_extra_whitespaces=False,
    )  # fmt: skip
    yield "tokenizer.model", model.getvalue()

    tekken = json.loads(TEKKEN.read_text("utf-8"))
    tekken["config"] |= {"default_vocab_size": TOKENS, "default_num_special_tokens": 20}
    yield "tekken.json", json.dumps(tekken | {"vocab": tekken["vocab"][:TOKENS]}).encode()


def main() -> None:
    for number, file in enumerate(sorted(Path("fixtures").glob("**/*.safetensors"))):
        if file.name.startswith(("model", "v1")):
            config = json_in(file.with_name("config.json"))
            add("safetensors", str(number), config, file.read_bytes())
    for file in Path("fixtures").glob("**/*.gguf"):
        add("gguf", file.name, file.read_bytes())
    with safe_open(LLAMA / "model.safetensors", "np") as weights:
        index = {"weight_map": dict.fromkeys(weights.keys(), "model.safetensors")}
    for number, file in enumerate(sorted(Path("fixtures").glob("**/config.json"))):
        add("config", str(number), file.read_bytes(), json.dumps(index).encode())

    settings = json_in(LLAMA / "tokenizer_config.json")
    for number, (name, content) in enumerate(vocabularies()):
        add("tokenizer", str(number), name.encode(), settings, content)
    for form in ("mxfp4", "nvfp4", "mxint8"):
        microscale("quantize", LLAMA, f"fuzz/corpus/gguf/{form}.gguf", "--format", form, "--force")


if __name__ == "__main__":
    main()
