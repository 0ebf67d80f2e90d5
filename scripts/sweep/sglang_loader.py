"""SGLang's own model classes, scheme selection and weight loaders, without their kernels.

SGLang decides much as it is imported, so a process poses as one GPU for all its life.
"""

import functools
import importlib.abc
import importlib.machinery
import json
import os
import re
import sys
import tempfile
import types
import uuid
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import torch

from sweep import servers
from sweep.servers import WIDE

#: The libraries of kernels, and others that loading has no use for.
ABSENT = [
    "aiter", "amdsmi", "av", "cuda", "cutlass", "datasets", "decord", "deep_ep", "deep_gemm",
    "dill", "flashinfer", "humming", "IPython", "meteorjson", "numba", "quack", "sgl_kernel",
    "soundfile", "tilelang", "timm", "torch_memory_saver", "torchaudio", "torchcodec",
    "triton_kernels", "uvicorn", "xxhash", "zstandard",
]  # fmt: skip
#: The schemes that round no inputs. Their kernel is Marlin, which only NVIDIA's GPUs have.
WEIGHT_ONLY = r"A16|Mxfp4MoEMethod"
#: The schemes whose only kernels are AITER's.
ONLY_AMD = r"QuarkW4A4"


class StandIn(types.ModuleType):
    __version__ = "99.0"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock()


class StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any) -> Any:
        is_absent = name.partition(".")[0] in ABSENT
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec: Any) -> types.ModuleType:
        return StandIn(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


class OnTheCpu(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        if function is torch.Tensor.to:
            args = ["cpu" if isinstance(given, str | torch.device) else given for given in args]
        kwargs = kwargs or {}
        is_for_gpu = "cuda" in str(kwargs.get("device"))
        return function(*args, **kwargs | ({"device": "cpu"} if is_for_gpu else {}))


def pose_as(gpu: str) -> None:
    # These would take the stand-ins for real.
    for library in ["compressed_tensors", "torch._dynamo", "torchao", "torchvision"]:
        importlib.import_module(library)
    os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"
    sys.modules["vllm"] = None  # type: ignore[assignment]
    sys.meta_path.append(StandIns())

    major, minor = servers.CAPABILITIES[gpu]
    properties = types.SimpleNamespace(
        name="GPU", major=major, minor=minor, total_memory=80 << 30, multi_processor_count=128,
        gcnArchName="gfx950" if gpu == "mi355" else "",
    )  # fmt: skip
    answers = {
        "is_available": True, "device_count": 1, "current_device": "cpu", "get_device_name": "GPU",
        "get_device_capability": (major, minor), "get_device_properties": properties,
        "set_device": None, "synchronize": None, "_lazy_init": None, "current_stream": MagicMock(),
    }  # fmt: skip
    calls = {name: MagicMock(return_value=answer) for name, answer in answers.items()}
    patch.multiple(torch.cuda, Stream=MagicMock, Event=MagicMock, **calls).start()
    if gpu == "mi355":
        torch.version.hip, torch.version.cuda = "7.2.0", None
    OnTheCpu().__enter__()


@functools.cache
def start(gpu: str) -> None:
    pose_as(gpu)
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    publish(
        ServerArgs(model_path="dummy", enable_fused_qk_norm_rope=False),
        role="test",
        ranks=SpawnRanks(world_rank=0),
    )
    store = Path(tempfile.mkdtemp()) / "store"
    parallel_state.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
    parallel_state.initialize_model_parallel("gloo")
    initialize_fp4_gemm_config()
    # Choosing the tiles of this fused kernel needs CUTLASS.
    patch("sglang.srt.layers.dual_gemm.DualGemm._select_mode", return_value=None).start()
    torch.set_default_dtype(torch.bfloat16)


def load(folder: Path) -> Any:
    """The model, in which a NaN or 0xFF is what the loader did not fill."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import loader

    # SGLang keeps the config of every path that it has read.
    link = folder.with_name(uuid.uuid4().hex)
    link.symlink_to(folder)
    described, options = ModelConfig(str(link), dtype="bfloat16"), LoadConfig()
    config = json.loads((folder / "config.json").read_text())
    # Published configs have this, and transformers saves only what follows from it.
    if "linear_attention" in (kinds := config.get("text_config", config).get("layer_types") or []):
        described.hf_text_config.full_attention_interval = kinds.index("full_attention") + 1
    quantization = loader._get_quantization_config(described, options)
    model = loader._initialize_model(described, options, quantization)
    if type(model).__module__.endswith(".transformers"):
        raise NotImplementedError("it has no model of its own")
    servers.mark_unfilled(model)
    # What it derives from the weights of latent attention needs kernels.
    model.post_load_weights = MagicMock()
    model.load_weights(loader.DefaultModelLoader(options)._get_all_weights(described, model))
    return model


def inputs_on(gpu: str, layer: Any, kind: str) -> str:
    """What the inputs of a layer in this format become."""
    method = getattr(layer, "scheme", None) or layer.quant_method
    name, is_amd = type(method).__name__, gpu == "mi355"
    # ModelOpt's methods for NVFP4 fall back to Marlin themselves.
    falls_back = name == "ModelOptFp4LinearMethod" and gpu == "hopper"
    if name == "ModelOptNvFp4FusedMoEMethod":
        falls_back = method._moe_runner_backend.is_marlin()
    if re.search(WEIGHT_ONLY, name) or falls_back:
        return "unsupported" if is_amd else WIDE
    return "unsupported" if re.search(ONLY_AMD, name) and not is_amd else kind


def check(claim: servers.Claim, gpu: str) -> None:
    start(gpu)
    try:
        model = load(claim.packed)
    except Exception:
        if claim.gpus[gpu] == "unsupported":
            return
        raise
    found = servers.parameters_of(model)
    for name, layer in model.named_modules():
        # Some of FlashInfer's kernels have the up projections before the gates.
        if getattr(getattr(layer, "quant_method", None), "load_up_proj_weight_first", False):
            for part in found.keys() & {
                f"{name}.w13_weight{end}" for end in ["", "_packed", "_scale"]
            }:
                found[part] = torch.cat(found[part].chunk(2, 1)[::-1], 1)
    formats = servers.check_weights(found, servers.parameters_of(load(claim.plain)))
    servers.check_scales(found, claim)
    layers = [
        (kind, inputs_on(gpu, model.get_submodule(name), kind)) for name, kind in formats.items()
    ]
    servers.check_support(claim, gpu, layers)
