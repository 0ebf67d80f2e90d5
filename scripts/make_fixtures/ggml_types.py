"""One matrix in each of ggml's types, as llama.cpp's library rounds it and gguf-py decodes it."""

import ctypes
import shutil
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

TYPES = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ4_NL"]
TYPES += ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]


def quantize(source: np.ndarray, kind: gguf.GGMLQuantizationType) -> np.ndarray:
    libraries = Path(shutil.which("llama-quantize") or "").parent.parent / "lib"
    library = ctypes.CDLL(str(libraries / "libggml-base.so"))
    packed = np.zeros(gguf.quant_shape_to_byte_shape(source.shape, kind), np.uint8)
    rows = map(ctypes.c_int64, [0, *source.shape])
    library.ggml_quantize_chunk(int(kind), source.ctypes, packed.ctypes, *rows, None)
    return packed


def write(root: Path) -> None:
    source = (0.02 * np.random.default_rng(0).standard_t(6, (4, 512))).astype(np.float32)
    writer = gguf.GGUFWriter(root / "numbers/ggml.gguf", "unknown")
    expected = {"source": source}
    for name in TYPES:
        kind = gguf.GGMLQuantizationType[name]
        packed = quantize(source, kind)
        writer.add_tensor(name.lower(), packed, raw_dtype=kind)
        expected[name.lower()] = gguf.dequantize(packed, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save_file(expected, root / "numbers/ggml.safetensors")
