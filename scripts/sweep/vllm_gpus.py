"""vLLM's own choice of kernels, on a CPU that poses as a GPU with all of vLLM's usual libraries."""

import copy
import functools
import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import MagicMock, patch

import torch

from sweep.servers import CAPABILITIES, WIDE

_SELECTOR = re.compile(r"init_\w+_linear_kernel|select_\w+_moe_backend")
#: Probes for a library, and the GPUs where it is there.
_PROBES = {
    r"has_flashinfer(?!_b12x)\w*|cutlass_(\w*fp8|group_gemm)_supported": ["hopper", "blackwell"],
    r"cutlass_fp4_supported|mxfp4_experts_quant_supported": ["blackwell"],
    r"has_quark|is_aiter_found_and_supported": ["mi355"],
}
_posed: list[str] = []
#: What the inputs of the last layer become.
_chosen: list[str] = []


def install() -> None:
    """Gives every choice of a kernel a stand-in, for as long as no GPU is posed as."""
    with patch("torch.cuda.get_device_properties", lambda _: MagicMock(gcnArchName="gfx950")):
        importlib.import_module("vllm.platforms.rocm")
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("vllm.")]
    for module, name, function in [(m, *item) for m in modules for item in vars(m).items()]:
        if _SELECTOR.fullmatch(name):
            setattr(module, name, functools.partial(_select, function))
        if name == "select_humming_moe_experts":
            setattr(module, name, _select_humming)
        if name == "CUTLASS_BLOCK_FP8_SUPPORTED":
            setattr(module, name, True)
        for probe, gpus in _PROBES.items():
            if re.fullmatch(probe, name):
                setattr(module, name, lambda *_, gpus=gpus: any(gpu in gpus for gpu in _posed))


def _select_humming(activation_key: Any, **_: Any) -> Any:
    """Humming chooses its kernels itself, on NVIDIA's GPUs. Elsewhere Marlin stands in for it."""
    _chosen.append(_inputs(activation_key))
    return None if "mi355" in _posed else MagicMock()


def _select(selector: Any, *args: Any, **options: Any) -> Any:
    if not _posed:
        return MagicMock() if "linear" in selector.__name__ else (MagicMock(), MagicMock())
    asked = []

    def watch(frame: Any, event: str, result: Any) -> None:
        if event == "return" and frame.f_code.co_name == "executed_activation_key":
            asked.append(result)

    sys.setprofile(watch)
    try:
        chosen = selector(*args, **options)
    finally:
        sys.setprofile(None)
    kernel = chosen[1] if isinstance(chosen, tuple) else type(chosen)
    # Where a weight-only kernel is forced, none is asked.
    inputs = _inputs(asked[-1] if asked else None)
    # Humming runs MXFP6 weights wherever it is installed.
    has_humming = "Mxfp6" in kernel.__name__ and inputs == WIDE and "mi355" not in _posed
    _chosen.append("emulated" if "Emulation" in kernel.__name__ and not has_humming else inputs)
    return chosen


def _inputs(key: Any) -> str:
    if key is None:
        return WIDE
    group = key.scale.group_shape
    if key.dtype == torch.float8_e4m3fn and group.col != 32:
        return "fp8-block" if group.col == 128 else "fp8" if group.row == 1 else "fp8 per tensor"
    if group.col == 16:
        return "nvfp4"
    return {torch.float8_e4m3fn: "mxfp8", torch.uint8: "mxfp4"}.get(key.dtype, str(key.dtype))


@contextmanager
def _posing_as(gpu: str) -> Iterator[None]:
    from vllm._aiter_ops import rocm_aiter_ops
    from vllm.platforms import PlatformEnum, current_platform
    from vllm.platforms.interface import DeviceCapability

    is_amd = gpu == "mi355"
    platform = {
        "_enum": PlatformEnum.ROCM if is_amd else PlatformEnum.CUDA,
        "get_device_capability": MagicMock(return_value=DeviceCapability(*CAPABILITIES[gpu])),
        "supports_fp8": MagicMock(return_value=True),
        "supports_mx": MagicMock(return_value=is_amd),
    }
    with ExitStack() as undo:
        undo.enter_context(patch.multiple(type(current_platform), **platform))
        aiter: dict[str, Any] = {
            "_AITER_ENABLED": is_amd,
            "fused_moe_supports_gate_mode": MagicMock(),
        }
        undo.enter_context(patch.multiple(rocm_aiter_ops, **aiter))
        undo.enter_context(torch.device("meta"))
        _posed.append(gpu)
        undo.callback(_posed.clear)
        yield


def inputs_on(gpu: str, config: Any, layer: Any) -> str:
    """What the inputs of a layer are rounded to, if it had the size of a real model's."""
    layer = copy.copy(layer)
    layer._parameters, layer._modules = {}, {}
    _chosen.clear()
    with _posing_as(gpu), suppress(ValueError, NotImplementedError):
        if hasattr(layer, "moe_config"):
            layer.moe_config = copy.copy(layer.moe_config)
            layer.moe_config.hidden_dim = layer.moe_config.intermediate_size_per_partition = 4096
            config.get_quant_method(layer, layer.layer_name)
        else:
            sizes = [4096] * len(getattr(layer, "output_partition_sizes", [1]))
            config.get_quant_method(layer, layer.prefix).create_weights(
                layer, 4096, sizes, 4096, sum(sizes), torch.bfloat16, weight_loader=None
            )
        return _chosen[-1]
    return "unsupported"
