"""vLLM's own model classes, scheme selection and weight loaders, on a CPU and without kernels.

Nothing is computed. A checkpoint passes if every parameter that the loader fills decodes to what
the same loader makes of the dense model.
"""

import functools
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch

from sweep.reference import Wrong, relative_error

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP6 = torch.tensor(
    [m / 8 if e == 0 else (1 + m / 8) * 2 ** (e - 1) for e in range(4) for m in range(8)]
)


@functools.cache
def start() -> None:
    """Imports vLLM, with a stand-in wherever it would choose a GPU kernel."""
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_LOGGING_LEVEL="CRITICAL")
    import vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors as schemes
    import vllm.model_executor.layers.quantization.mxfp4  # noqa: F401
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.layers.fused_moe import config as moe_config
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl

    for name in ("w4a4_mxfp4", "w4a4_nvfp4", "w8a8_mxfp8"):
        __import__(f"{schemes.__package__}.compressed_tensors_moe.compressed_tensors_moe_{name}")
    schemes.CompressedTensorsConfig._check_scheme_supported = MagicMock(return_value=True)
    for name, module in list(sys.modules.items()):
        if re.match(r"vllm.model_executor.layers.(quantization|fused_moe.unquantized)", name):
            for function in list(vars(module)):
                if function.startswith("init_") and function.endswith("_linear_kernel"):
                    setattr(module, function, lambda *_, **__: MagicMock())
                if function.startswith("select_") and function.endswith("_moe_backend"):
                    setattr(module, function, lambda *_, **__: (MagicMock(), MagicMock()))
    CpuPlatform.check_and_update_config = MagicMock()
    choose_attention = CpuPlatform.get_attn_backend_cls
    CpuPlatform.get_attn_backend_cls = staticmethod(
        lambda wanted, attn_selector_config, **options: choose_attention(
            wanted, attn_selector_config._replace(use_sparse=False), **options
        )
    )
    CPUMLAImpl.is_sparse = True
    moe_config.current_platform = MagicMock(wraps=moe_config.current_platform)
    moe_config.current_platform.is_cuda_alike = MagicMock(return_value=True)
    for activation in ("gelu_new", "gelu_fast", "gelu_quick"):
        setattr(torch.ops._C, activation, MagicMock())
    registry._run_in_subprocess = lambda work: work()
    with set_current_vllm_config(VllmConfig()):
        store = Path(tempfile.mkdtemp()) / "store"
        init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
        initialize_model_parallel(1, 1)


def load(folder: Path) -> dict[str, Any]:
    """The parameters that the loader leaves, in which a NaN or 0xFF is what it did not fill."""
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
        for parameter in model.parameters():
            parameter.data.reshape(-1).view(torch.uint8).fill_(0xFF)
        DefaultModelLoader(config.load_config).load_weights(model, described)
    return {name: entry.data for name, entry in model.named_parameters() if not entry.is_meta}


def decoded(parameters: dict[str, Any], name: str) -> Any:
    """The dense weight that the parameters under `name` stand for."""
    scales = parameters.get(f"{name}_scale")
    codes = parameters.get(f"{name}_packed", parameters.get(name))
    if scales is None or codes is None:
        return codes
    if codes.dtype == torch.uint8:
        block_len = 16 if f"{name}_global_scale" in parameters else 32
        bits = 8 * codes.shape[-1] // (block_len * scales.shape[-1])
        stream = (codes[..., None] >> torch.arange(8) & 1).flatten(-2).unflatten(-1, (-1, bits))
        magnitudes = {4: FP4, 6: FP6}[bits][(stream[..., :-1] << torch.arange(bits - 1)).sum(-1)]
        codes = magnitudes * (1 - 2 * stream[..., -1])
    if scales.dtype == torch.uint8:
        scales = 2.0 ** (scales.float() - 127)
    else:
        # vLLM keeps one factor for the weights that it fuses.
        factors = parameters[f"{name}_global_scale"]
        scales = scales.float() / factors.reshape(*scales.shape[:-2], -1).amax(-1)[..., None, None]
    return codes.float() * scales.repeat_interleave(codes.shape[-1] // scales.shape[-1], -1)


def check(packed: Path, plain: Path) -> None:
    try:
        found, dense = load(packed), load(plain)
    except Exception as error:
        # Not all of vLLM's errors can be sent to another process.
        raise Wrong(repr(error)) from None
    for name, expected in dense.items():
        if not expected.is_floating_point() or expected.isnan().all():
            continue
        weight = decoded(found, name)
        if weight is None or weight.shape != expected.shape:
            raise Wrong(f"{name} is missing, or has another shape")
        is_filled = ~expected.isnan()
        if not relative_error(expected[is_filled], weight[is_filled]) < 2**-7:
            raise Wrong(f"{name} is loaded as something else")
