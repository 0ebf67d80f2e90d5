"""vLLM's own model classes, scheme selection and weight loaders, on a CPU and without kernels."""

import functools
import importlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch

from sweep import servers, vllm_gpus

METHODS = ["mxfp4", "modelopt", "quark.quark", "compressed_tensors.compressed_tensors"] + [
    f"compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_{name}"
    for name in ["w4a4_mxfp4", "w4a4_nvfp4", "w6a8_mxfp6", "w8a8_mxfp8", "w8a8_fp8"]
]


@functools.cache
def start() -> None:
    """Imports vLLM, with a stand-in wherever it would choose a GPU kernel."""
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_LOGGING_LEVEL="CRITICAL")
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.layers.fused_moe import config as moe_config
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

    for name in METHODS:
        importlib.import_module(f"vllm.model_executor.layers.quantization.{name}")
    vllm_gpus.install()
    CpuPlatform.get_device_capability = MagicMock(return_value=None)
    CpuPlatform.check_and_update_config = MagicMock()
    choose_attention = CpuPlatform.get_attn_backend_cls
    CpuPlatform.get_attn_backend_cls = staticmethod(
        lambda wanted, attn_selector_config, **options: choose_attention(
            wanted, attn_selector_config._replace(use_sparse=False), **options
        )
    )
    CPUMLAImpl.is_sparse = True
    # The CPU's attention, which never runs here, takes an FP8 cache only with AVX-512.
    torch.cpu._is_avx512_supported = MagicMock(return_value=True)
    moe_config.current_platform = MagicMock(wraps=moe_config.current_platform)
    moe_config.current_platform.is_cuda_alike = MagicMock(return_value=True)
    for activation in ("gelu_new", "gelu_fast", "gelu_quick"):
        setattr(torch.ops._C, activation, MagicMock())
    registry._run_in_subprocess = lambda work: work()
    with set_current_vllm_config(VllmConfig()):
        store = Path(tempfile.mkdtemp()) / "store"
        init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
        initialize_model_parallel(1, 1)


@contextmanager
def loaded(folder: Path) -> Iterator[tuple[Any, Any]]:
    """The model, in which a NaN or 0xFF is what the loader did not fill, and its quantization."""
    start()
    from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    described = ModelConfig(
        str(folder), skip_tokenizer_init=True, dtype="bfloat16", enforce_eager=True,
        language_model_only=True,
    )  # fmt: skip
    config = VllmConfig(model_config=described, load_config=LoadConfig(use_tqdm_on_load=False))
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        model = initialize_model(config)
        servers.mark_unfilled(model)
        DefaultModelLoader(config.load_config).load_weights(model, described)
        yield model, config.quant_config


def check(claim: servers.Claim) -> None:
    with loaded(claim.plain) as (model, _):
        dense = servers.parameters_of(model)
    with loaded(claim.packed) as (model, quantization):
        found = servers.parameters_of(model)
        formats = servers.check_weights(found, dense)
        servers.check_scales(found, claim)
        modules = {
            (kind, type(layer := model.get_submodule(name))): layer
            for name, kind in formats.items()
        }
        for gpu in claim.gpus:
            layers = [
                (kind, vllm_gpus.inputs_on(gpu, quantization, layer))
                for (kind, _), layer in modules.items()
            ]
            servers.check_support(claim, gpu, layers)
