"""Checks every GPU path against the CPU, and times calibration for a random model of 8B's shape.

It needs a checkout and an installed wheel with torch, transformers and accelerate, but no network:

    python scripts/check_gpu.py [--device cuda] [results|kernels|solver|8b ...]
"""

import argparse
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import check_kernels
import microscale as ms
from microscale import _native
from microscale.torch import _device, _lockstep, calibrate, load, pack, prepare, save, tensors_of
from microscale.torch._planes import lend_planes
from microscale.torch._solver import Solver
from sweep import families, tiny

FIXTURES = Path(__file__).parent.parent / "fixtures"
TEXT, HELD_OUT = (FIXTURES / f"trained/{name}.txt" for name in ["calibration", "held-out"])
TRAINED = FIXTURES / "trained/model"
FAMILIES = ["qwen3_5_moe", "deepseek_v3", "gemma4", "nemotron_h"]
RECIPES: dict[str, dict[str, Any]] = {
    "MXFP4, with sampling": {"windows": 3},
    "a mix": {"bits": 8.5, "windows": 2, "text_only": True},
    "NVFP4 with inputs": {
        "format": "nvfp4", "dynamic_activations": True, "windows": 2, "text_only": True,
    },
    "low effort": {"effort": "low", "windows": 2},
}  # fmt: skip
LLAMA_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256,
}  # fmt: skip
#: How far a KL divergence may be from the CPU's. Calibration turns last bits into other codes.
SCORED, CALIBRATED = 0.02, 0.3

#: What is compared, its value on the CPU and on the device, and their tolerance.
Comparison = tuple[str, float, float, float]


def saved(model: Any, folder: Path) -> Path:
    model.to("cpu", torch.bfloat16).save_pretrained(folder)
    shutil.copy(FIXTURES / "models/llama/tokenizer.json", folder)
    return folder


def loss(source: Path, out: Path, device: str = "cpu") -> float:
    return ms.evaluate(source, out, text=HELD_OUT, windows=2, device=device).kl


def of_families(device: str, folder: Path) -> Iterator[Comparison]:
    for name in FAMILIES:
        source = saved(tiny.build(name, families.named(name).options), folder / name)
        for recipe, options in RECIPES.items():
            kl = []
            for each in ["cpu", device]:
                out = folder / "out"
                ms.quantize_checkpoint(
                    source, out, calibrate=TEXT, device=each, force=True, **options
                )
                kl.append(loss(source, out))
            yield f"{name}, {recipe}", kl[0], kl[1], CALIBRATED
        yield f"{name}, eval", kl[1], loss(source, out, device), SCORED


def of_tight_memory(device: str, folder: Path) -> Iterator[Comparison]:
    def run(name: str, device: str, **options: Any) -> float:
        options |= {"calibrate": TEXT, "text_only": True, "windows": 8, "device": device}
        ms.quantize_checkpoint(TRAINED, folder / name, **options)
        return loss(TRAINED, folder / name)

    def fail_halfway(fitter: Any, projection: Any, *arguments: Any, **keywords: Any) -> Any:
        if projection.layer.endswith(".1"):
            torch.empty(1 << 48, device=device)
        return fit(fitter, projection, *arguments, **keywords)

    expected, fit = run("roomy", "cpu"), _lockstep.Fitter.fit
    with mock.patch.object(_lockstep, "free_bytes", lambda device: 0):
        yield "activations paged out", expected, run("paged", device), CALIBRATED
    try:
        with mock.patch.object(_lockstep.Fitter, "fit", fail_halfway):
            run("resumed", device)
    except (OSError, ValueError) as error:
        print(f"As it should: {error}")
    yield "resumed after running out", expected, run("resumed", device, resume=True), CALIBRATED


def of_models_in_memory(device: str, folder: Path) -> Iterator[Comparison]:
    import accelerate

    def run(place: Callable[[Any], Any]) -> float:
        model = place(transformers.AutoModelForCausalLM.from_pretrained(TRAINED, dtype="float32"))
        batches = [{"input_ids": torch.tensor(list(TEXT.read_bytes()[:4096])).view(8, -1)}]
        tensors = calibrate(model, batches, bits=8, dynamic_activations=True)
        ms.quantize_checkpoint(TRAINED, folder / "given", tensors=tensors, force=True)
        return loss(TRAINED, folder / "given")

    expected = run(lambda model: model)
    yield "calibrate", expected, run(lambda model: model.to(device)), CALIBRATED
    offloaded = run(lambda model: accelerate.cpu_offload(model, torch.device(device)))
    yield "calibrate, offloaded", expected, offloaded, CALIBRATED


def of_training(device: str, folder: Path) -> Iterator[Comparison]:
    ids = torch.tensor(list(TEXT.read_bytes()[:256])).view(4, -1)

    def loss_of(model: Any, device: str) -> Any:
        return model(ids.to(device), labels=ids.to(device), use_cache=False).loss

    for format in ["mxfp4", "nvfp4"]:
        model = tiny.build("qwen3_moe", {"num_hidden_layers": 2}).to(device).train()
        model.set_experts_implementation("batched_mm")
        compiled = torch.compile(prepare(model, format), fullgraph=True)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        for _ in range(3):
            optimizer.step()
            optimizer.zero_grad()
            (last := loss_of(compiled, device)).backward()
        save(model, folder / "trained", force=True)
        packed = load(folder / "trained", dtype="float32")
        expected = float(loss_of(packed, "cpu"))
        yield f"compiled training, {format}", expected, float(last), 1e-4
        yield f"packed layers, {format}", expected, float(loss_of(packed.to(device), device)), 1e-4
        on_host = tensors_of(packed.to("cpu"))
        yield f"the same codes, {format}", 1, on_host == tensors_of(pack(model)), 0


def check_results(device: str, folder: Path) -> None:
    wrong = []
    for checks in [of_families, of_tight_memory, of_models_in_memory, of_training]:
        for name, expected, found, tolerance in checks(device, folder):
            print(f"{name:40} {expected:10.5f} on the CPU, {found:10.5f} on {device}", flush=True)
            wrong += [name] * (not abs(found - expected) <= tolerance * abs(expected))
    if wrong:
        raise SystemExit(f"These differ from the CPU: {', '.join(wrong)}")


class HostClock:
    """Stands in for a treatment or its rounding, and adds up the time of their calls."""

    def __init__(self, inner: Any, seconds: list[float]) -> None:
        self._inner, self._seconds = inner, seconds

    def __getattr__(self, name: str) -> Any:
        def timed(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = getattr(self._inner, name)(*arguments)
            self._seconds.append(time.perf_counter() - start)
            return HostClock(result, self._seconds) if name == "begin" else result

        return getattr(self._inner, name) if name == "group_len" else timed


def time_solver(device: str, folder: Path) -> None:
    experts = [(1024, 2048), (2048, 512)] * 256
    for name, shapes in [("4096 x 14336", [(4096, 14336)]), ("256 experts of 2048 x 512", experts)]:
        on_host: list[float] = []
        treatment: Any = HostClock(_native.Treatment("mxfp4", False, 0), on_host)

        def solve(shape: tuple[int, int], treatment: Any = treatment) -> None:
            weight, solver = (
                torch.randn(shape, device=device),
                Solver(shape[1], torch.device(device)),
            )
            sources = torch.randn(1024, 64, device=device) @ torch.randn(
                64, shape[1], device=device
            )
            solver.add(sources / 8 + torch.randn_like(sources))
            float(solver.solve(weight, weight, treatment, 1.0, [], lambda: None)[1][0, 0])

        start = time.perf_counter()
        with ThreadPoolExecutor(1 if device == "cpu" else 4) as pool:
            list(pool.map(solve, shapes))
        seconds = time.perf_counter() - start
        print(
            f"{name}: {seconds:.1f} s; calls that round on the host add up to {sum(on_host):.1f} s"
        )


def time_8b(device: str, folder: Path) -> None:
    seconds = {}
    for layers in [1, 4]:
        with torch.device(device):
            config = transformers.LlamaConfig(num_hidden_layers=layers, **LLAMA_8B)
            source = saved(transformers.LlamaForCausalLM(config), folder / "8b")
        start = time.perf_counter()
        ms.quantize_checkpoint(source, folder / "8b-out", calibrate=TEXT, device=device, force=True)
        seconds[layers] = time.perf_counter() - start
        shutil.rmtree(source)
    layer = (seconds[4] - seconds[1]) / 3
    print(f"8B: {layer:.1f} s a layer, so {(seconds[1] + 31 * layer) / 60:.1f} minutes for all 32")


def time_kernels(device: str, folder: Path) -> None:
    from triton.testing import do_bench

    check_kernels.check(device)
    values = torch.randn(16384, 8192, device=device, dtype=torch.bfloat16)
    copy = do_bench(values.clone)
    print(f"The kernels give the scalar codec's bits. Times over a copy's {copy * 1000:.0f} µs:")
    for format in [facts["name"] for facts in ms.formats()["formats"]]:
        codec, planes = _device.codec_of(format), lend_planes(ms.quantize(values, format))[0]
        planes = planes._replace(
            **{name: getattr(planes, name).to(device) for name in planes._fields[:3]}
        )
        runs = {
            "fake_quantize": partial(ms.fake_quantize, values, format),
            "quantize": partial(_device.quantize, values, codec, -1, None, None, 0, packs=True),
            "dequantize": partial(torch.ops.microscale.dequantize, *planes, values.dtype),
            "with mse": partial(ms.fake_quantize, values, format, scale_rule="mse"),
            "stochastic": partial(ms.fake_quantize, values, format, rounding="stochastic"),
            "along columns": partial(ms.fake_quantize, values, format, axis=0),
        }
        if find_spec("torchao") and format not in ["mxint8", "nvfp4-e5m3"]:
            runs["torchao's fake_quantize"] = partial(compiled_torchao(format), values)
        print(
            format, *(f"{name} {do_bench(run) / copy:.2f}" for name, run in runs.items()), sep=", "
        )


def compiled_torchao(format: str) -> Any:
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    elements = {
        "mxfp4": torch.float4_e2m1fn_x2, "mxfp6-e2m3": "fp6_e2m3", "mxfp6-e3m2": "fp6_e3m2",
        "mxfp8-e4m3": torch.float8_e4m3fn, "mxfp8-e5m2": torch.float8_e5m2,
    }  # fmt: skip

    def rounded(values: Any) -> Any:
        if format in elements:
            return mx_tensor.MXTensor.to_mx(values, elements[format], 32).dequantize(values.dtype)
        scale = nvfp4_tensor.per_tensor_amax_to_scale(values.abs().max())
        return nvfp4_tensor.NVFP4Tensor.to_nvfp4(values, 16, scale).dequantize(values.dtype)

    return torch.compile(rounded, fullgraph=True)


def main() -> None:
    parts = {
        "results": check_results,
        "kernels": time_kernels,
        "solver": time_solver,
        "8b": time_8b,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        for part in arguments.parts:
            parts[part](arguments.device, Path(folder))


if __name__ == "__main__":
    main()
