"""llama.cpp's own library, in a process of its own, since it aborts on what it dislikes.

Usage: python llama_cpp.py LIBRARIES MODEL < REQUEST. The request has "tokens" to run, "texts" to
split, or an "mmproj" and the "pixels" of a picture of some "size" to encode.
"""

import ctypes
import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

POINTER = ctypes.c_void_p
FLOATS = ctypes.POINTER(ctypes.c_float)
#: Where scripts/build_llama_cpp leaves the newer build.
NEWER = Path("target/llama.cpp")


class Opaque(ctypes.Structure):
    """Room for any of the structs that are only passed from one call to the next."""

    _fields_ = [("bytes", ctypes.c_uint64 * 64)]


class Prompt(ctypes.Structure):
    """The older build has two flags in place of the length, which do not matter here."""

    _fields_ = [("text", ctypes.c_char_p), ("len", ctypes.c_size_t), ("flags", ctypes.c_size_t)]


def answers(model: Path, **request: Any) -> dict[str, Any]:
    """The answer of each build. The older one may fail to load a model that the newer one runs."""
    tools = Path(shutil.which("llama-completion") or sys.exit("llama.cpp is not on PATH"))
    builds = {"newer": NEWER / "build/bin", "older": tools.resolve().parents[1] / "lib"}
    found = {}
    for build, libraries in builds.items():
        if libraries.exists():
            command = [sys.executable, "-I", __file__, str(libraries), str(model)]
            done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True)
            if not done.returncode:
                found[build] = json.loads(done.stdout)
            elif not (found and b"_from_file failed" in done.stderr):
                raise RuntimeError(f"{build}: {done.stderr.decode(errors='replace')[-280:]}")
    return found


def call_in(libraries: str, library: str, name: str, result: Any, *arguments: Any) -> Any:
    function = getattr(ctypes.CDLL(f"{libraries}/lib{library}.so"), f"{library}_{name}")
    function.restype = result
    returned = function(*arguments)
    if result is POINTER and returned is None:
        sys.exit(f"{name} failed")
    return POINTER(returned) if result is POINTER else returned


def see(libraries: str, model: Any, request: dict[str, Any]) -> Any:
    """The embeddings of the picture's last piece, which is all of it."""
    call = functools.partial(call_in, libraries, "mtmd")
    usual = call("context_params_default", Opaque)
    context = call("init_from_file", POINTER, request["mmproj"].encode(), model, usual)
    picture = call("bitmap_init", POINTER, *request["size"], bytes.fromhex(request["pixels"]))
    marker, chunks = call("default_marker", ctypes.c_char_p), call("input_chunks_init", POINTER)
    prompt = ctypes.byref(Prompt(marker, len(marker)))
    call("tokenize", None, context, chunks, prompt, ctypes.byref(picture), ctypes.c_size_t(1))
    count = call("input_chunks_size", ctypes.c_size_t, chunks)
    pieces = (call("input_chunks_get", POINTER, chunks, ctypes.c_size_t(at)) for at in range(count))
    *_, last = (piece for piece in pieces if call("input_chunk_get_type", ctypes.c_int, piece))
    call("encode_chunk", None, context, last)
    width = call_in(libraries, "llama", "model_n_embd_inp", ctypes.c_int32, model)
    tokens = call("input_chunk_get_n_tokens", ctypes.c_size_t, last)
    values = call("get_output_embd", FLOATS, context)
    return [values[token * width : (token + 1) * width] for token in range(tokens)]


def serve(libraries: str, path: str, request: dict[str, Any]) -> Any:
    call = functools.partial(call_in, libraries, "llama")
    call("backend_init", None)
    model = call(
        "model_load_from_file", POINTER, path.encode(), call("model_default_params", Opaque)
    )
    vocabulary = call("model_get_vocab", POINTER, model)

    def split(text: bytes) -> list[int]:
        ids = (ctypes.c_int32 * (4 * len(text) + 8))()
        count = call("tokenize", ctypes.c_int32, vocabulary, text, len(text), ids, len(ids), 1, 1)
        return ids[:count]

    if "texts" in request:
        return [split(text.encode()) for text in request["texts"]]
    if "mmproj" in request:
        return see(libraries, model, request)
    context = call("init_from_model", POINTER, model, call("context_default_params", Opaque))
    call("set_n_threads", None, context, 1, 1)
    width, rows = call("vocab_n_tokens", ctypes.c_int32, vocabulary), []
    for token in map(ctypes.c_int32, request["tokens"]):
        if call(
            "decode", ctypes.c_int32, context, call("batch_get_one", Opaque, ctypes.byref(token), 1)
        ):
            sys.exit("llama_decode failed")
        rows.append(call("get_logits_ith", FLOATS, context, -1)[:width])
    return rows


if __name__ == "__main__":
    print(json.dumps(serve(sys.argv[1], sys.argv[2], json.load(sys.stdin))))
