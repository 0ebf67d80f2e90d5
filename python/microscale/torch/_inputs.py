"""Rounding a layer's inputs as engines do, on any device, with gradients straight through."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._device import NVFP4_RANGE, codec_of
from ._operators import fake_quantize

_FP8 = torch.finfo(torch.float8_e4m3fn)


class Inputs(NamedTuple):
    """What a checkpoint declares."""

    format: str
    scale_rule: str | None
    #: NVFP4's global scale or FP8's only one, if it is static.
    scale: float | None
    #: How many values share an FP8 scale: 0 is a token, and `None` all.
    group_len: int | None

    @staticmethod
    def usual(format: str, amax: float | None = None) -> "Inputs":
        """As compressed-tensors declares them."""
        codec = codec_of(format)
        rule = ("rceil" if codec.element.bits == 8 else "even") if codec.is_mx else None
        return Inputs(codec.format, rule, amax / NVFP4_RANGE if amax else None, None)

    def round(self, x: Tensor) -> Tensor:
        if self.format != "fp8":
            amax = None if self.scale is None else self.scale * NVFP4_RANGE
            return fake_quantize(x, self.format, scale_rule=self.scale_rule, tensor_amax=amax)
        if x.numel() == 0:
            return x
        rows = x.detach().float().reshape((1, -1) if self.group_len is None else (-1, x.shape[-1]))
        length, group_len = rows.shape[1], self.group_len or rows.shape[1]
        groups = torch.nn.functional.pad(rows, (0, -length % group_len)).unflatten(
            1, (-1, group_len)
        )
        scale = self.scale or (groups.abs().amax(2, True) / _FP8.max).clamp(torch.finfo().tiny)
        if self.scale_rule:
            scale = torch.as_tensor(scale).log2().ceil().exp2()
        codes = (groups / scale).clamp(_FP8.min, _FP8.max).to(torch.float8_e4m3fn)
        rounded = (codes.float() * scale).flatten(1)[:, :length].reshape(x.shape).to(x.dtype)
        return rounded + (x - x.detach())
