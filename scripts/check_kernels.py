"""Holds the Triton kernels against the scalar codec: `python check_kernels.py cpu` in Triton's
interpreter, `cuda` on a GPU. `compile` builds them for three GPUs, and needs none."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import microscale as ms
from microscale.torch import _device

FORMATS = [facts["name"] for facts in ms.formats()["formats"]] + ["mxfp4-b16", "mxfp6-b128"]
RULES = ["floor", "even", "ceil", "rceil", "mse", "ocp-1.1"]
ROUNDINGS = ["ties-away", "ties-toward-zero", "toward-zero", "up", "down", "stochastic"]
SEED, TARGETS = 2**63 + 5, [("cuda", 90, 32), ("cuda", 100, 32), ("hip", "gfx950", 64)]


def patterns(dtype: torch.dtype) -> Tensor:
    """Every 16-bit pattern, among its neighbours and among strangers, finite ones mostly."""
    every = torch.arange(1 << 16).to(torch.int16).view(dtype)
    finite = every[every.isfinite()]
    return torch.cat([every, finite[torch.randperm(len(finite))]]).view(-1, 256)


def ties() -> Tensor:
    """Every multiple of 1/512 of a binade's first number, with its float32 neighbours, in blocks
    whose largest magnitudes lie on and beside each rule's threshold."""
    grid = (torch.arange(512, 1024) / 512 * 2.0 ** -torch.arange(20)[:, None]).flatten()
    values = torch.cat([grid, grid.nextafter(grid * 2), -grid.nextafter(grid * 0)])
    shuffled = values[torch.randperm(len(values))].view(-1, 16)
    shuffled[:, 0] = 1.5
    tiny = torch.randint(1 << 24, (4096,), dtype=torch.int32).view(torch.float32)
    return torch.cat([values, shuffled.flatten(), tiny, values.view(3, -1).T.flatten()]).view(
        -1, 256
    )


def cases() -> Iterator[tuple[Tensor, str, dict[str, Any]]]:
    for format in FORMATS:
        rules: list[Any] = RULES if format.startswith("mx") else [None, "mse"]
        for rule in rules:
            yield patterns(torch.bfloat16), format, {"scale_rule": rule}
            yield ties(), format, {"scale_rule": rule}
        yield patterns(torch.float16), format, {}
        yield ties(), format, {"tensor_amax": 1.5 * 2688}
        for rounding in ROUNDINGS:
            yield (
                torch.cat([ties(), patterns(torch.bfloat16)[256:]]),
                format,
                {"rounding": rounding},
            )
        # The noise passes to another key within these.
        position = 2**33 - (2 * splitmix(SEED)) % 2**33 - 101
        for axis in range(3):
            options = {"axis": axis, "rounding": "stochastic", "position": position}
            yield torch.randn(5, 70, 33), format, options


def splitmix(counter: int) -> int:
    z = (counter + 1) * 0x9E3779B97F4A7C15 % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def assert_same(found: Tensor, expected: Tensor, case: object) -> None:
    found, expected = (
        each.cpu().float().nan_to_num(123.0).view(torch.int32) for each in [found, expected]
    )
    assert torch.equal(found, expected), (case, (found != expected).nonzero()[:3])


def check_decoding(tensor: ms.MxTensor, device: str, dtype: torch.dtype, case: object) -> None:
    stored, divides = tensor._inner.factors()
    pairs = [
        [1.0, each] if divide else [each, 1.0] for each, divide in zip(stored, divides, strict=True)
    ]
    rows = [torch.tensor(plane).flatten(0, -2) for plane in [tensor.elements, tensor.scales]]
    elements, scales, factors = (plane.to(device) for plane in [*rows, torch.tensor(pairs)])
    length = tensor.shape[tensor.axis]
    found = _device.dequantize(
        elements, scales, factors, _device.codec_of(tensor.format), length, dtype
    )
    assert_same(found, tensor.dequantize(dtype).movedim(tensor.axis, -1).reshape(-1, length), case)


def check(device: str) -> None:
    for values, format, options in cases():
        case, expected = (
            (format, values.dtype, options),
            ms.quantize(values, format, seed=SEED, **options),
        )
        codec = _device.codec_of(
            format, options.get("scale_rule"), options.get("rounding", "ties-to-even")
        )
        amax = torch.tensor(options["tensor_amax"]) if "tensor_amax" in options else None
        seed, position = torch.tensor(SEED - 2**64), options.get("position", 0)
        arguments = values.to(device), codec, options.get("axis", -1), amax, seed, position
        planes = _device.quantize(*arguments, packs=True)
        for found, plane in zip(
            planes, [expected.elements, expected.scales, expected.factors], strict=False
        ):
            assert_same(found, torch.tensor(plane).flatten(), case)
        assert_same(_device.quantize(*arguments)[0], expected.dequantize(values.dtype), case)
        if "axis" in options:
            check_decoding(expected, device, values.dtype, case)

    # Every element's code under every scale's.
    for format, dtype in itertools.product(FORMATS, [torch.float32, torch.bfloat16, torch.float16]):
        like = ms.quantize(np.zeros((256, 512)), format)
        elements = np.random.default_rng(0).permuted(
            np.resize(np.arange(256, dtype=np.uint8), like.elements.shape), axis=1
        )
        scales = np.arange(256, dtype=np.uint8).repeat(like.scales.shape[1])
        factors = np.linspace(0.01, 3, 256) if format == "nvfp4" else 1.0
        tensor = ms.MxTensor.from_planes(format, like.shape, elements, scales, factors=factors)
        check_decoding(tensor, device, dtype, (format, dtype))


def compile_all() -> None:
    """Launches on the CPU, and builds what each launch asks for instead of running it."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from microscale.torch import _kernels

    def build(name: str, programs: int, *arguments: Any) -> None:
        kernel, signature, constants = getattr(_kernels, name), {}, {}
        for parameter, argument in zip(kernel.params, arguments, strict=True):
            if parameter.is_constexpr or argument is None:
                signature[parameter.name], constants[parameter.name] = "constexpr", argument
            else:
                signature[parameter.name] = pointers.get(getattr(argument, "dtype", None), "i64")
        for target in TARGETS:
            source, options = ASTSource(kernel, signature, constants), {"enable_fp_fusion": False}
            built = triton.compile(source, GPUTarget(*target), options)
            assert built.asm.get("cubin") or built.asm["hsaco"]

    pointers = {torch.bfloat16: "*i16", torch.float16: "*fp16", torch.float32: "*fp32"}
    pointers |= {torch.uint8: "*u8", torch.int32: "*i32", torch.int64: "*i64"}
    mock.patch.multiple(_device, _run=build, _TILE_LEN=512).start()
    kinds = itertools.cycle([("mse", "ties-to-even"), (None, "stochastic"), (None, "up")])
    for format, dtype, kind in zip(
        FORMATS[:8], itertools.cycle(list(pointers)[:3]), kinds, strict=False
    ):
        codec, values = (
            _device.codec_of(format, *kind),
            torch.ones(4, 64 + len(format) % 2, dtype=dtype),
        )
        for packs in [False, True]:
            _device.quantize(values, codec, -packs, None, torch.tensor(0), 0, packs=packs)
        plane = torch.zeros(4, 2, dtype=torch.uint8)
        _device.dequantize(plane, plane, torch.ones(1, 2), codec, 64, dtype)


if __name__ == "__main__":
    torch.manual_seed(0)
    if sys.argv[1] == "compile":
        compile_all()
    else:
        if sys.argv[1] == "cpu":
            # The interpreter takes as long for a program of any size.
            _device._TILE_LEN = 1 << 15
        check(sys.argv[1])
