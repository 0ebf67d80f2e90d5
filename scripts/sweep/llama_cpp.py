"""llama.cpp's own library, in a process of its own, since it aborts on what it dislikes.

Usage: python llama_cpp.py MODEL < REQUEST. The request has "tokens" to run or "texts" to split.
"""

import ctypes
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

POINTER = ctypes.c_void_p


class Opaque(ctypes.Structure):
    """Room for any of the structs that are only passed from one call to the next."""

    _fields_ = [("bytes", ctypes.c_uint64 * 64)]


def ask(model: Path, **request: Any) -> Any:
    command = [sys.executable, "-I", __file__, str(model)]
    done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode(errors="replace")[-600:])
    return json.loads(done.stdout)


def serve(path: str, request: dict[str, Any]) -> Any:
    tools = Path(shutil.which("llama-completion") or sys.exit("llama.cpp is not on PATH"))
    library = ctypes.CDLL(str(tools.resolve().parents[1] / "lib/libllama.so"))

    def call(name: str, result: Any, *arguments: Any) -> Any:
        function = getattr(library, f"llama_{name}")
        function.restype = result
        returned = function(*arguments)
        if result is POINTER and returned is None:
            sys.exit(f"llama_{name} failed")
        return POINTER(returned) if result is POINTER else returned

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
    context = call("init_from_model", POINTER, model, call("context_default_params", Opaque))
    call("set_n_threads", None, context, 1, 1)
    width, rows = call("vocab_n_tokens", ctypes.c_int32, vocabulary), []
    for token in map(ctypes.c_int32, request["tokens"]):
        if call(
            "decode", ctypes.c_int32, context, call("batch_get_one", Opaque, ctypes.byref(token), 1)
        ):
            sys.exit("llama_decode failed")
        rows.append(call("get_logits_ith", ctypes.POINTER(ctypes.c_float), context, -1)[:width])
    return rows


if __name__ == "__main__":
    print(json.dumps(serve(sys.argv[1], json.load(sys.stdin))))
