"""What ml_dtypes, gfloat, torchao and ggml make of single values and of blocks."""

import json
from pathlib import Path
from typing import Any

import gfloat
import gguf
import ml_dtypes
import numpy as np
import torch
from gfloat import Domain, FormatInfo, RoundMode, formats
from safetensors.torch import save_file
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor


def byte_float(precision: int, bias: int, *, ieee: bool) -> FormatInfo:
    return FormatInfo(
        "custom", 8, precision, bias=bias, is_signed=True, has_subnormals=True, has_nz=ieee,
        domain=Domain.Extended if ieee else Domain.Finite,
        num_high_nans=2 ** (precision - 1) - 1 if ieee else 0, is_twos_complement=False,
    )  # fmt: skip


E5M3 = FormatInfo(
    "e5m3", 8, 4, bias=15, is_signed=False, has_subnormals=True, has_nz=False,
    domain=Domain.Finite, num_high_nans=1, is_twos_complement=False,
)  # fmt: skip
TYPES = {
    "e2m1": ("float4_e2m1fn", formats.format_info_ocp_e2m1),
    "e2m3": ("float6_e2m3fn", formats.format_info_ocp_e2m3),
    "e3m2": ("float6_e3m2fn", formats.format_info_ocp_e3m2),
    "e4m3": ("float8_e4m3fn", formats.format_info_ocp_e4m3),
    "e5m2": ("float8_e5m2", formats.format_info_ocp_e5m2),
    "int8": (None, formats.format_info_ocp_int8),
    "e8m0": ("float8_e8m0fnu", formats.format_info_ocp_e8m0),
    "e3m4": ("float8_e3m4", byte_float(5, 3, ieee=True)),
    "e4m3ieee": ("float8_e4m3", byte_float(4, 7, ieee=True)),
    "e4m3fnuz": ("float8_e4m3fnuz", byte_float(4, 8, ieee=False)),
    "e5m2fnuz": ("float8_e5m2fnuz", byte_float(3, 16, ieee=False)),
    "e4m3b11fnuz": ("float8_e4m3b11fnuz", byte_float(4, 11, ieee=False)),
    "e5m3": ("float8_e5m3fnu", E5M3),
}
MODES = ["TiesToEven", "TiesToAway", "TowardZero", "TowardPositive", "TowardNegative"]
ELEMENTS = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6-e2m3": "fp6_e2m3",
    "mxfp6-e3m2": "fp6_e3m2",
    "mxfp8-e4m3": torch.float8_e4m3fn,
    "mxfp8-e5m2": torch.float8_e5m2,
}


def digest(values: Any) -> int:
    """A position-dependent sum of the values' f32 bits, which keeps the fixture small."""
    bits = np.where(np.isnan(values), 0x7FC00000, values.astype(np.float32).view(np.uint32))
    weights = np.arange(1, 2 * len(values), 2, dtype=np.uint64)
    return int((bits.astype(np.uint64) * weights).sum())


def probes(values: Any) -> Any:
    """Every f16 and bf16; then each value and tie of the type, with its f32 and f64 neighbours."""
    codes = np.arange(1 << 16, dtype=np.uint16)
    halves = [codes.view(half).astype(np.float64) for half in (np.float16, ml_dtypes.bfloat16)]
    grid = np.unique(np.abs(values[np.isfinite(values)]))
    grid = np.append(grid, 2 * grid[-1] - grid[-2])
    edges = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2])
    near = [edges] + [
        np.nextafter(edges.astype(width), width(way)).astype(np.float64)
        for width in (np.float32, np.float64)
        for way in (-np.inf, np.inf)
    ]
    inputs = np.concatenate(halves + near + [-part for part in near])
    return inputs[~np.isnan(inputs)]


def rounded(name: str, info: FormatInfo, inputs: Any, mode: str, saturate: bool) -> Any:
    if name == "e8m0":
        # Only within its range, and with ties up, as in ml_dtypes.
        inputs = inputs[(inputs >= 2.0**-127) & (inputs <= 2.0**127)]
        mode = mode.replace("TiesToEven", "TiesToAway")
    elif not info.is_signed:
        inputs = inputs[~np.signbit(inputs)]
    values = gfloat.round_ndarray(info, inputs, RoundMode[mode], saturate)
    # Int8's range is kept symmetric, and it has one zero.
    return np.maximum(values, -127 / 64) + 0.0 if name == "int8" else values


def element_digests() -> dict[str, dict[str, int]]:
    digests = {}
    for name, (dtype, info) in TYPES.items():
        codes = np.arange(1 << info.k, dtype=np.uint8)
        decoded = codes.view(getattr(ml_dtypes, dtype)) if dtype else codes.view(np.int8) / 64
        values = decoded.astype(np.float64)
        digests[name] = {"decode": digest(values)}
        for saturate in [True, False] if np.isnan(values).any() else [True]:
            for mode in MODES:
                key = f"{mode} {'Saturate' if saturate else 'NonFinite'}"
                digests[name][key] = digest(rounded(name, info, probes(values), mode, saturate))
    return digests


def under_e5m3(blocks: Any) -> Any:
    wanted = np.clip(np.abs(blocks).max(1, keepdims=True) / 6, 2.0**-17, 114688)
    scales = wanted.astype(ml_dtypes.float8_e5m3fnu).astype(np.float32)
    elements = np.clip(blocks / scales, -6, 6).astype(ml_dtypes.float4_e2m1fn)
    return torch.tensor(elements.astype(np.float32) * scales)


def block_values() -> dict[str, Any]:
    torch.manual_seed(0)
    source = (torch.randn(24, 64) * 2.0 ** torch.randint(-20, 20, (24, 1))).bfloat16()
    source[0, :8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    source[0, 8:32] = 0
    tensors = {"source": source}
    for name, element in ELEMENTS.items():
        for rule in ["floor", "even", "ceil", "rceil"]:
            tensor = MXTensor.to_mx(source, element, 32, ScaleCalculationMode[rule.upper()])
            tensors[f"{name} {rule}"] = tensor.dequantize(torch.bfloat16)
    wide, mxfp4 = source.float().numpy(), gguf.GGMLQuantizationType.MXFP4
    blocks = [
        gfloat.quantize_block(formats.format_info_mxint8, block, gfloat.compute_scale_amax)
        for block in wide.astype(np.float64).reshape(-1, 32)
    ]
    tensors["mxint8 floor"] = torch.tensor(np.array(blocks)).view(24, 64).bfloat16()
    tensors["nvfp4-e5m3"] = under_e5m3(wide.reshape(-1, 16)).view(24, 64)
    tensors["ggml"] = torch.tensor(gguf.dequantize(gguf.quantize(wide, mxfp4), mxfp4)).bfloat16()
    return tensors


def write(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with np.errstate(all="ignore"):
        (folder / "elements.json").write_text(json.dumps(element_digests(), indent=1) + "\n")
    save_file(block_values(), folder / "blocks.safetensors")
