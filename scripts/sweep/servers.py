"""What vLLM's and SGLang's checks share. Neither computes anything.

A checkpoint passes if every parameter that the server's loader fills decodes to what the same
loader makes of the dense model, and if its choice of kernels on each GPU is what the summary says.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from sweep.reference import Wrong, relative_error

CAPABILITIES = {"hopper": (9, 0), "blackwell": (10, 0), "mi355": (9, 5)}
#: The summary's words for how a server runs an output. The last that holds for a layer counts.
SUPPORTS = ["as-declared", "emulated", "wide-inputs", "rounded-inputs", "unsupported"]
WIDE = "16 bits"
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP6 = torch.tensor(
    [m / 8 if e == 0 else (1 + m / 8) * 2 ** (e - 1) for e in range(4) for m in range(8)]
)
TILE_LEN = 128


@dataclass(frozen=True)
class Claim:
    """An output, its dequantized twin, and what the summary says of one server."""

    packed: Path
    plain: Path
    has_dynamic_activations: bool
    gpus: dict[str, str]
    command: str


def mark_unfilled(model: Any) -> None:
    for parameter in model.parameters():
        parameter.data.reshape(-1).view(torch.uint8).fill_(0xFF)


def parameters_of(model: Any) -> dict[str, Any]:
    return {name: entry.data for name, entry in model.named_parameters() if not entry.is_meta}


def decoded(parameters: dict[str, Any], name: str) -> tuple[str, Any]:
    """The format of the parameters under `name`, and the dense weight that they stand for."""
    scales = parameters.get(f"{name}_scale", parameters.get(f"{name}_scale_inv"))
    codes = parameters.get(f"{name}_packed", parameters.get(name))
    if scales is None or codes is None:
        return WIDE, codes
    if scales.element_size() > 1:
        return _decoded_fp8(codes, scales.float())
    divisors, factors = (parameters.get(name + end) for end in ["_global_scale", "_scale_2"])
    factors = factors if divisors is None else 1 / divisors
    bits = 8 * codes.shape[-1] // ((32 if factors is None else 16) * scales.shape[-1])
    if bits < 8:
        stream = (codes[..., None] >> torch.arange(8) & 1).flatten(-2).unflatten(-1, (-1, bits))
        magnitudes = {4: FP4, 6: FP6}[bits][(stream[..., :-1] << torch.arange(bits - 1)).sum(-1)]
        codes = magnitudes * (1 - 2 * stream[..., -1])
    if factors is None:
        kind, scales = f"mxfp{bits}", 2.0 ** (scales.view(torch.uint8).float() - 127)
    else:
        # A server keeps one global scale for the weights that it fuses.
        factor = factors.reshape(*scales.shape[:-2], -1).amax(-1)[..., None, None]
        kind, scales = "nvfp4", scales.float() * factor
    return kind, codes.float() * scales.repeat_interleave(codes.shape[-1] // scales.shape[-1], -1)


def _decoded_fp8(codes: Any, scales: Any) -> tuple[str, Any]:
    *stack, rows, columns = codes.shape
    if scales.numel() * columns == codes.numel():
        return "fp8", codes.float() * scales.reshape(*stack, rows, 1)
    tiles = scales.reshape(*stack, -(-rows // TILE_LEN), -1)
    each = tiles.repeat_interleave(TILE_LEN, -2).repeat_interleave(TILE_LEN, -1)
    return "fp8-block", codes.float() * each[..., :rows, :columns]


def check_weights(found: dict[str, Any], dense: dict[str, Any]) -> dict[str, str]:
    """Gives the format of each quantized module."""
    formats = {}
    for name, expected in dense.items():
        if not expected.is_floating_point() or expected.isnan().all():
            continue
        kind, weight = decoded(found, name)
        if weight is None or weight.ndim != expected.ndim:
            raise Wrong(f"{name} is missing, or has another shape")
        is_filled = ~expected.isnan()
        if weight.shape != expected.shape:
            raise Wrong(f"{name} has the shape {weight.shape}, and not {expected.shape}")
        if not relative_error(expected[is_filled], weight[is_filled]) < 2**-7:
            raise Wrong(f"{name} is loaded as something else")
        if kind != WIDE:
            formats[name.rpartition(".")[0]] = kind
    return formats


def check_scales(found: dict[str, Any], claim: Claim) -> None:
    """Every static scale of inputs or of the cache must arrive, if the command has a use for it."""
    stored = load_file(claim.packed / "model.safetensors")
    kinds = [r"input_(global_)?scale"]
    if "--kv-cache-dtype fp8" in claim.command:
        kinds += [r"\.k_(scale|proj.output_scale)", r"\.v_(scale|proj.output_scale)"]
    for kind in kinds:
        wanted, loaded = (
            {
                float(value)
                for name in each
                if re.search(kind, name)
                for value in each[name].bfloat16().view(-1)
            }
            for each in [stored, found]
        )
        if not wanted <= loaded:
            raise Wrong(f"not all of `{kind}` are loaded")


def check_support(claim: Claim, gpu: str, layers: Iterable[tuple[str, str]]) -> None:
    """`layers` has each one's format, and what its inputs become, or else one of SUPPORTS."""

    def support(kind: str, inputs: str) -> str:
        declared = kind if claim.has_dynamic_activations or kind.startswith("fp8") else WIDE
        if inputs in SUPPORTS or inputs == declared:
            return inputs if inputs in SUPPORTS else "as-declared"
        return "wide-inputs" if inputs == WIDE else "rounded-inputs"

    each = set(layers)
    found = max((support(*layer) for layer in each), key=SUPPORTS.index)
    if found != claim.gpus[gpu]:
        raise Wrong(f"on {gpu} it is {found} and not {claim.gpus[gpu]}: {sorted(each)}")
