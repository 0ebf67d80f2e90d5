"""ggml's CPU back end, compiled for this processor and called directly."""

import ctypes
import os
import tarfile
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

from tools import run

PACKAGE, VERSION = "llama_cpp_python", "0.3.38"
WORK = Path("target/peers")
CMAKE = ["uv", "tool", "run", "cmake"]
F32 = 0
TYPES = {"mxfp4": 39, "nvfp4": 40}


def build(target: str) -> Path:
    """The folder with a target of llama.cpp: for AVX2 alone if MICROSCALE_SIMD says so."""
    source = WORK / f"{PACKAGE}-{VERSION}"
    if not source.exists():
        download = ["pip", "download", "--no-deps", "--no-binary", PACKAGE, "--dest", WORK]
        run(*download, f"{PACKAGE}=={VERSION}")
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(WORK)
    is_native = os.environ.get("MICROSCALE_SIMD") != "avx2"
    # Both share a folder, so that switching compiles only the back end again.
    switches = {"GGML_NATIVE": is_native, "GGML_AVX2": True, "GGML_FMA": True, "GGML_F16C": True}
    switches |= {"GGML_AVX": True, "GGML_SSE42": True, "GGML_BMI2": True, "LLAMA_OPENSSL": False}
    switches |= {f"LLAMA_BUILD_{part}": False for part in ["TESTS", "EXAMPLES", "SERVER"]}
    options = [f"-D{name}={value}" for name, value in switches.items()]
    run(*CMAKE, "-S", source / "vendor/llama.cpp", "-B", WORK / "build", *options)
    run(*CMAKE, "--build", WORK / "build", "--target", target, "--parallel", os.cpu_count())
    return WORK / "build/bin"


class InitParams(ctypes.Structure):
    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


class Ggml:
    def __init__(self) -> None:
        folder = build("ggml-cpu")
        ctypes.CDLL(str(folder / "libggml-base.so"), ctypes.RTLD_GLOBAL)
        self.library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self.backend = self.call("ggml_backend_cpu_init")
        self.call("ggml_backend_cpu_set_n_threads", self.backend, c_int(1))

    def call(self, name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
        """Plain integers are passed as 64 bits, and tensors as the addresses of their values."""
        function = getattr(self.library, name)
        function.restype = returns
        words = [
            entry.data_ptr() if isinstance(entry, torch.Tensor) else entry for entry in arguments
        ]
        return function(*(c_int64(word) if isinstance(word, int) else word for word in words))

    def quantize(self, dense: torch.Tensor, name: str) -> torch.Tensor:
        size = self.call("ggml_row_size", TYPES[name], dense.numel(), returns=c_size_t)
        packed = torch.zeros(size, dtype=torch.uint8)
        self.call(f"quantize_row_{name}_ref", dense, packed, dense.numel())
        return packed

    def repack_buffer_type(self) -> int:
        registry = self.call("ggml_backend_cpu_reg")
        getter = b"ggml_backend_dev_get_extra_bufts"
        address = self.call("ggml_backend_reg_get_proc_address", registry, getter)
        device = self.call("ggml_backend_reg_dev_get", registry, 0)
        for found in ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(device):
            if not found:
                break
            if self.call("ggml_backend_buft_name", found, returns=c_char_p) == b"CPU_REPACK":
                return int(found)
        raise RuntimeError("ggml was built without repacking")

    def product(self, packed: torch.Tensor, name: str, x: torch.Tensor) -> Callable[[], object]:
        """Multiplies, and quantizes `x` each time. Only MXFP4 has a repacked kernel."""
        batch, length = x.shape
        rows = len(packed) // self.call("ggml_row_size", TYPES[name], length, returns=c_size_t)
        plain = self.call("ggml_backend_cpu_buffer_type")
        held, context = (self.call("ggml_init", InitParams(1 << 20, None, True)) for _ in range(2))
        weights = self.call("ggml_new_tensor_2d", held, TYPES[name], length, rows)
        buffer_type = self.repack_buffer_type() if name == "mxfp4" else plain
        self.call("ggml_backend_alloc_ctx_tensors_from_buft", held, buffer_type)
        self.call("ggml_backend_tensor_set", weights, packed, 0, len(packed))

        inputs = self.call("ggml_new_tensor_2d", context, F32, length, batch)
        graph = self.call("ggml_new_graph", context)
        result = self.call("ggml_mul_mat", context, weights, inputs)
        self.call("ggml_build_forward_expand", graph, result)
        self.call("ggml_backend_alloc_ctx_tensors_from_buft", context, plain)
        self.call("ggml_backend_tensor_set", inputs, x, 0, x.nbytes)
        return lambda: self.call("ggml_backend_graph_compute", self.backend, graph)
