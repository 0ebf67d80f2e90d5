"""Whether llama.cpp, and the folder made back from a GGUF, split text as its tokenizer does."""

import base64
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import sentencepiece
import tiktoken
import transformers
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from transformers.integrations.mistral import convert_tekken_tokenizer

from make_fixtures.models import sample_text, tiny, train_tokenizer
from sweep import llama_cpp
from tools import microscale

Encode = Callable[[str], list[int]]

PUBLISHED = Path(str(files("mistral_common") / "data"))
PIECES = PUBLISHED / "tokenizer.model.v1"
TEKKEN = PUBLISHED / "tekken_240911.json"
ORDINARY = [
    "", " ", "Hello world", " Hello  world   ", "\tif x:\r\n\t\treturn\n\n\n  y \n",
    "I'M sure they've WON'T it's", "1234567 3.14159 ½ ²", "café Ångström naïve İstanbul ſ",
    "日本語のテキスト、中文。한국어", "مرحبا שלום",
    "👩‍👩‍👧 🇫🇷 \U0001fae0", "a\u00a0b\u2003c\u200bd\x7f",
    "camelCaseHTTPServer snake_case //path/to?q=1&r=<0x0A>", "!!!???...\n---\n", "x" * 100,
]  # fmt: skip
MARKED = "नमस्ते สวัสดี"
SPECIAL = ["{0}", "a{0}b", "a {0} b", "{0}{0}\n{0} Hello"]
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
UPPER, LOWER = (
    rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for case in [r"\p{Lu}\p{Lt}", r"\p{Ll}"]
)
WORDS = [
    rf"[^\r\n\p{{L}}\p{{N}}]?{letters}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    for letters in [f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*"]
]
KIMI = "|".join(
    [r"[\p{Han}]+", *WORDS, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"]
)


def bare_pieces(folder: Path) -> Encode:
    shutil.copy(PIECES, folder / "tokenizer.model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"add_eos_token": True}))
    model = sentencepiece.SentencePieceProcessor(str(PIECES))
    return lambda text: model.encode(text, add_bos=True, add_eos=True)


def bare_tekken(folder: Path) -> Encode:
    shutil.copy(TEKKEN, folder / "tekken.json")
    model = Tekkenizer.from_file(TEKKEN)
    return lambda text: model.encode(text, bos=True, eos=False)


def saved(tokenizer: Any, folder: Path) -> Encode:
    tokenizer.save(str(folder / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


def pieces_with(folder: Path, *steps: Any) -> Any:
    bare_pieces(folder)
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    tokenizer = tokenizer.backend_tokenizer
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = None
    return tokenizer


def like_llama_2(folder: Path) -> Encode:
    return saved(pieces_with(folder, normalizers.Prepend("▁")), folder)


def like_gemma(folder: Path) -> Encode:
    tokenizer = pieces_with(folder)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n\n", "<table>")])
    return saved(tokenizer, folder)


def like_phi_3(folder: Path) -> Encode:
    tokenizer = pieces_with(folder, normalizers.Prepend("▁"))
    tokenizer.add_special_tokens(["<|endoftext|>", AddedToken("</s>", rstrip=True, special=True)])
    return saved(tokenizer, folder)


def like_mistral_nemo(folder: Path) -> Encode:
    return saved(convert_tekken_tokenizer(str(TEKKEN)).backend_tokenizer, folder)


def bytewise_with(kind: Any) -> Any:
    bytewise = json.loads(convert_tekken_tokenizer(str(TEKKEN)).backend_tokenizer.to_str())["model"]
    merges = [tuple(pair) for pair in bytewise["merges"]]
    tokenizer = kind(bytewise["vocab"], merges).backend_tokenizer
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


def like_qwen(folder: Path) -> Encode:
    return saved(bytewise_with(transformers.Qwen2Tokenizer), folder)


def like_qwen_3_5(folder: Path) -> Encode:
    return saved(bytewise_with(transformers.Qwen3_5Tokenizer), folder)


def like_deepseek(folder: Path) -> Encode:
    tokenizer = bytewise_with(transformers.GPT2Tokenizer)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in DEEPSEEK]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    return saved(tokenizer, folder)


def bare_kimi(folder: Path) -> Encode:
    tokens = [token["token_bytes"] for token in json.loads(TEKKEN.read_bytes())["vocab"][:130_000]]
    lines = (f"{token} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    code = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(code))
    ranks = {base64.b64decode(token): rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding("", pat_str=KIMI, mergeable_ranks=ranks, special_tokens={}).encode


def like_gpt_2_with_an_end(folder: Path) -> Encode:
    tokenizer = train_tokenizer(sample_text()).backend_tokenizer
    tokenizer.post_processor = TemplateProcessing("$A <|end|>", special_tokens=[("<|end|>", 0)])
    return saved(tokenizer, folder)


KINDS = [
    bare_pieces, bare_tekken, like_llama_2, like_gemma, like_phi_3, like_mistral_nemo, like_qwen,
    like_qwen_3_5, like_deepseek, bare_kimi, like_gpt_2_with_an_end,
]  # fmt: skip


def texts_for(folder: Path) -> list[str]:
    """The libraries of bare files take no special token from a text."""
    if not (folder / "tokenizer.json").exists():
        return ORDINARY
    added = Tokenizer.from_file(str(folder / "tokenizer.json")).get_added_tokens_decoder()
    chosen = [added[key].content for key in sorted(added)[:4] + sorted(added)[-2:]]
    return ORDINARY + [form.format(token) for form in SPECIAL for token in chosen]


def faults_of(make: Callable[[Path], Encode], work: Path) -> Iterator[str]:
    source, output, back = work / "source", work / "model.gguf", work / "back"
    source.mkdir()
    encode = make(source)
    tiny("llama", hidden_size=32, vocab_size=131_136).save_pretrained(source)
    warnings = microscale("quantize", source, output)["warnings"]
    microscale("dequantize", output, back, "--to-transformers")

    texts = texts_for(source)
    if not any("combining marks" in warning for warning in warnings):
        texts = [*texts, MARKED]
    restored = transformers.AutoTokenizer.from_pretrained(back)
    found = llama_cpp.answers(output, texts=texts)
    found["--to-transformers"] = [restored.encode(text) for text in texts]
    for reader, rows in found.items():
        for text, ids in zip(texts, rows, strict=True):
            if ids != encode(text):
                yield f"{reader}: {text!r} is {ids}, not {encode(text)}"


def faults(make: Callable[[Path], Encode]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        return list(faults_of(make, Path(folder)))
