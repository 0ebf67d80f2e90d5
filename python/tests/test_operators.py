"""The torch operators under every kind of tracing, and their kernels against the scalar codec."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import microscale as ms
from microscale.torch import pack
from microscale.torch._planes import lend_planes

ops = torch.ops.microscale


class Rounding(nn.Module):
    def forward(self, x):
        return ms.fake_quantize(x, "nvfp4", axis=0) * 2


class Product(nn.Module):
    weights = ms.quantize(np.random.default_rng(0).normal(size=(7, 40)))

    def forward(self, x):
        return self.weights.linear(x)


TRACERS = {
    "compile": lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager"),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
    "make_fx": lambda module, x: make_fx(module)(x),
    "vmap": lambda module, x: lambda x: torch.vmap(module)(torch.stack([9 * x, x]))[1],
}


@pytest.mark.parametrize(("mode", "interprets"), [("cpu", "1"), ("compile", "0")])
def test_the_kernels_give_the_scalar_bits_and_build_for_three_gpus(tmp_path, mode, interprets):
    settings = {"TRITON_INTERPRET": interprets, "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-Wignore", "scripts/check_kernels.py", mode]
    subprocess.run(command, env=os.environ | settings, check=True)


def test_the_operators_pass_opcheck():
    x, (planes, _) = (
        torch.randn(3, 40, requires_grad=True),
        lend_planes(ms.quantize(torch.randn(5, 40), "nvfp4")),
    )
    options = None, "nvfp4", 1, None, "stochastic", 0, "saturate", 1.0
    torch.library.opcheck(ops.fake_quantize, (x, torch.ones(3), torch.tensor(7), *options))
    torch.library.opcheck(ops.linear, (x, *planes))
    torch.library.opcheck(ops.dequantize, (*planes, torch.bfloat16))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize(
    "make", [Rounding, Product, lambda: pack(nn.Sequential(nn.Linear(40, 7)), "nvfp4")]
)
def test_a_trace_computes_on_new_values_what_eager_does(tracer, make):
    module, (first, second) = make(), torch.randn(2, 6, 40)
    traced = TRACERS[tracer](module, first)
    traced(first)
    assert torch.equal(traced(second), module(second))


def test_gradients_pass_a_packed_product_under_any_transform():
    weights, x = ms.quantize(torch.randn(5, 40)), torch.randn(3, 40)
    gradient = torch.vmap(torch.func.grad(lambda row: weights.linear(row).sum()))(x)
    torch.testing.assert_close(gradient, weights.dequantize(torch.float32).sum(0).expand(3, 40))


@pytest.mark.parametrize("compiles", [False, True])
def test_derivatives_pass_straight_through_in_both_modes(compiles):
    def derivatives(x):
        summed = torch.func.grad(lambda x: ms.fake_quantize(x).sum())
        return torch.func.jvp(ms.fake_quantize, (x,), (2 * x,))[1], summed(x)

    run = torch.compile(derivatives, fullgraph=True, backend="aot_eager", disable=not compiles)
    x = torch.randn(40)
    torch.testing.assert_close(run(x), (2 * x, torch.ones(40)))


def test_the_meta_device_gives_shapes_and_errors():
    x = torch.empty(4, 40, device="meta", dtype=torch.bfloat16)
    assert (ms.fake_quantize(x).shape, ms.fake_quantize(x).dtype) == (x.shape, x.dtype)
    with pytest.raises(ValueError, match="mxfp5"):
        ms.fake_quantize(x, "mxfp5")


def test_noise_follows_torchs_generator_unless_a_seed_is_given():
    x, noisy = torch.randn(4, 64), partial(ms.fake_quantize, rounding="stochastic")
    for rounded in [noisy, torch.compile(noisy, fullgraph=True, backend="aot_eager")]:
        torch.manual_seed(1)
        first, second = rounded(x), rounded(x)
        torch.manual_seed(1)
        assert torch.equal(rounded(x), first) and not torch.equal(first, second)
    assert np.array_equal(noisy(x, seed=2**63 + 1), noisy(x.numpy(), seed=2**63 + 1))
