"""Arrays in and out, against ml_dtypes and against each other."""

import copy
import multiprocessing
import pickle
import sys
import threading
import tracemalloc

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import torch

import microscale as ms

ELEMENTS = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m4": ml_dtypes.float8_e3m4,
    "e4m3-fnuz": ml_dtypes.float8_e4m3fnuz,
}
FORMATS = [entry["name"] for entry in ms.formats()["formats"]]


def random(*shape):
    """Values that every wide float holds."""
    return np.random.default_rng(0).integers(-120, 120, shape).astype(np.float32) / 16


class Foreign:
    """It has nothing but DLPack, and perhaps a device to copy from."""

    def __init__(self, tensor, device=1):
        self.tensor, self.device = tensor, device

    def __dlpack_device__(self):
        return self.device, 0

    def __dlpack__(self, dl_device=None, **options):
        assert self.device == 1 or dl_device == (1, 0)
        return self.tensor.__dlpack__()


@pytest.mark.parametrize("name", ELEMENTS)
def test_every_code_and_every_half_casts_as_in_ml_dtypes(name):
    dtype, limits = ELEMENTS[name], ml_dtypes.finfo(ELEMENTS[name])
    codes = np.arange(1 << limits.bits, dtype=np.uint8)
    np.testing.assert_array_equal(ms.decode(codes, name), codes.view(dtype).astype(np.float32))

    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = np.tile(halves[np.isfinite(halves)], (4, 1)).T[::-1]
    expected = np.clip(halves.astype(np.float32), -float(limits.max), float(limits.max)).astype(
        dtype
    )
    np.testing.assert_array_equal(ms.encode(halves, name), expected.view(np.uint8))


@pytest.mark.parametrize("name", ["e2m1", "e2m3", "e3m2", "e4m3", "e5m2"])
def test_blocks_are_the_standards_formula_in_ml_dtypes(name):
    dtype, values = ELEMENTS[name], np.random.default_rng(1).normal(size=(50, 32))
    largest = float(ml_dtypes.finfo(dtype).max)
    scales = 2 ** (
        np.floor(np.log2(abs(values).max(1, keepdims=True))) - np.floor(np.log2(largest))
    )
    expected = np.clip(values / scales, -largest, largest).astype(dtype).astype(float) * scales
    format = f"mxfp{ml_dtypes.finfo(dtype).bits}-{name}"
    np.testing.assert_array_equal(ms.quantize(values, format).dequantize(np.float64), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_any_kind_type_and_strides_give_the_same_tensor(format):
    values = random(3, 70, 40)
    tensor, brain = torch.from_numpy(values), torch.from_numpy(values).bfloat16()
    unaligned = np.frombuffer(b"." + values.tobytes(), np.float32, offset=1).reshape(values.shape)
    alike = [
        *(values.astype(entry) for entry in [np.float64, np.float16, ml_dtypes.bfloat16, ">f4"]),
        np.asfortranarray(values),
        values[::-1, :, ::-1].copy()[::-1, :, ::-1],
        np.repeat(values, 2, axis=2)[:, :, ::2],
        unaligned,
        values.tolist(),
        tensor.half(),
        brain.permute(2, 0, 1).contiguous().permute(1, 2, 0),
        torch.nn.Parameter(tensor),
        (-tensor)._neg_view(),
        Foreign(brain),
        Foreign(tensor, device=2),
        mx.array(values).astype(mx.bfloat16),
    ]
    for axis in [-1, 1]:
        expected = ms.quantize(values, format, axis=axis)
        assert [ms.quantize(entry, format, axis=axis) == expected for entry in alike] == [
            True
        ] * len(alike)


def test_narrow_floats_broadcasts_and_empty_arrays_are_read():
    values = random(4, 32).astype(ml_dtypes.float8_e4m3fn)
    expected = ms.quantize(values.astype(np.float32))
    assert ms.quantize(values) == expected
    assert ms.quantize(torch.tensor(values.view(np.uint8)).view(torch.float8_e4m3fn)) == expected
    assert (ms.quantize(np.broadcast_to(np.float32(3), (5, 33))).dequantize() == 3).all()
    for shape in [(0, 32), (3, 0)]:
        assert (
            ms.fake_quantize(torch.ones(shape)).shape == ms.quantize(np.ones(shape)).shape == shape
        )


def test_an_input_is_not_copied_and_neither_are_the_planes():
    values = random(1024, 1024).astype(ml_dtypes.bfloat16).T[::-1]
    tracemalloc.start()
    tensor = ms.quantize(values)
    elements = tensor.elements
    assert tracemalloc.get_traced_memory()[1] < 100_000
    tracemalloc.stop()

    assert np.shares_memory(elements, tensor[5:].elements)
    with pytest.raises(ValueError, match="read-only"):
        elements[0] = 0
    with pytest.raises(ValueError, match="WRITEABLE"):
        tensor.scales.setflags(write=True)
    expected = elements.copy()
    del tensor
    ms.quantize(-values)
    np.testing.assert_array_equal(elements, expected)


def test_other_threads_run_meanwhile():
    values, may_run, ran = random(1024, 1024), threading.Event(), []
    thread = threading.Thread(target=lambda: ran.append(may_run.wait()))
    # Now only a call that releases the GIL lets another thread run.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        thread.start()
        may_run.set()
        assert any(ms.quantize(values) and ran for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)


def _large_results():
    tensor = ms.quantize(random(1024, 1024))
    return tensor.scales.tobytes(), tensor.linear(torch.from_numpy(random(1024))).tolist()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_any_number_of_threads_and_a_forked_child_agree():
    expected, threads = _large_results(), ms.get_num_threads()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(_large_results).get(timeout=60) == expected
    ms.set_num_threads(3)
    assert (ms.get_num_threads(), _large_results()) == (3, expected)
    ms.set_num_threads(threads)


def test_fake_quantize_keeps_the_kind_and_passes_gradients_through():
    values = random(4, 40)
    expected = ms.quantize(values, "mxfp4", axis=0).dequantize()
    for entry in [
        values.astype(ml_dtypes.bfloat16),
        values.astype(np.float16),
        torch.tensor(values).bfloat16(),
        torch.tensor(values).double(),
        mx.array(values).astype(mx.bfloat16),
    ]:
        rounded = ms.fake_quantize(entry, "mxfp4", axis=0)
        assert (type(rounded), rounded.dtype) == (type(entry), entry.dtype)
        assert rounded.tolist() == expected.tolist()

    weight = torch.tensor(values, requires_grad=True)
    ms.fake_quantize(weight, "nvfp4").backward(gradient := torch.randn(4, 40))
    assert torch.equal(weight.grad, gradient)
    assert torch.func.grad(lambda entry: ms.fake_quantize(entry).sum())(weight).eq(1).all()


def test_stochastic_rounding_is_unbiased_and_seeded():
    values = np.tile(np.float32([6, 1.1]), (2000, 16))
    first, again, other = (
        ms.fake_quantize(values, rounding="stochastic", seed=entry) for entry in [1, 1, 2]
    )
    assert (first == again).all() and (first != other).any()
    assert first[:, 1::2].mean() == pytest.approx(1.1, abs=0.01)


@pytest.mark.parametrize("format", FORMATS)
def test_products_are_those_of_the_decoded_values(format):
    weights, x = ms.quantize(random(37, 70), format), random(2, 3, 70)
    dense = weights.dequantize(np.float64)
    close = {"rtol": 1e-5, "atol": 1e-3}
    np.testing.assert_allclose(weights.linear(x), x @ dense.T, **close)
    np.testing.assert_array_equal(weights.T.linear(x[0, 0]), weights.linear(x)[0, 0])
    assert torch.equal(
        weights.linear(torch.tensor(x).bfloat16()), torch.tensor(weights.linear(x)).bfloat16()
    )

    x_mx = ms.quantize(x[0], "mxint8")
    np.testing.assert_allclose(weights.linear(x_mx), x_mx.dequantize() @ dense.T, **close)
    assert weights[4].dot(x_mx[-1]) == weights.linear(x_mx[2])[4]

    leaf = torch.tensor(x, requires_grad=True)
    weights.linear(leaf).sum().backward()
    np.testing.assert_allclose(leaf.grad[1, 2], dense.sum(0), **close)


def test_a_product_on_torchs_threads_has_the_same_bits():
    weights, x = ms.quantize(random(1000, 300), "nvfp4"), random(5, 300)
    for entry in [weights, weights.T]:
        np.testing.assert_array_equal(entry.linear(torch.tensor(x)), weights.linear(x))


def test_a_tensor_survives_pickling_copying_and_its_own_planes():
    with ms.open("fixtures/layouts/ct-nvfp4/model") as checkpoint:
        with_divisor = checkpoint.tensor("model.layers.0.mlp.up_proj.weight")
    for tensor in [with_divisor, ms.quantize(random(3, 40, 5), "mxfp6-e3m2-b16", axis=1)]:
        assert pickle.loads(pickle.dumps(tensor)) == copy.deepcopy(tensor) == tensor
        planes = tensor.format, tensor.shape, tensor.elements, tensor.scales
        rebuilt = ms.MxTensor.from_planes(*planes, axis=tensor.axis, factors=tensor.factors)
        np.testing.assert_allclose(rebuilt, tensor, rtol=1e-6)


PACKED = ms.quantize(np.ones((4, 64)))
VAST = np.broadcast_to(np.float32(1), (1 << 30, 1 << 25))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: ms.quantize(np.ones(4), "mxfp5"), ValueError, "unknown format `mxfp5`"),
        (lambda: ms.quantize(np.ones(4), axis=1), ValueError, "no axis 1"),
        (lambda: ms.quantize(np.ones(4), axis=-2), ValueError, "no axis -2"),
        (lambda: ms.quantize(np.float32(1)), ValueError, "no axis"),
        (lambda: ms.quantize(np.ones(4), "nvfp4", scale_rule="ceil"), ValueError, "nvfp4 takes"),
        (lambda: ms.quantize(np.ones(4), rounding="near"), ValueError, "unknown rounding"),
        (lambda: ms.quantize(np.ones(4, np.int32)), TypeError, "int32"),
        (lambda: ms.quantize(np.ones(4, complex)), TypeError, "complex"),
        (lambda: ms.quantize(torch.ones(4, dtype=torch.int64)), TypeError, "int64"),
        (lambda: ms.quantize(torch.ones(4, dtype=torch.uint8)), TypeError, "uint8"),
        (lambda: ms.quantize(torch.ones(4, 4).to_sparse()), TypeError, "dense"),
        (lambda: ms.quantize(PACKED.to_torchao()), TypeError, "MXTensor"),
        (lambda: ms.quantize("text"), TypeError, "not str"),
        (lambda: ms.quantize(np.ones([1] * 33)), ValueError, "at most 32 axes"),
        (lambda: ms.quantize(VAST), MemoryError, "not enough memory"),
        (lambda: ms.encode(VAST, "e4m3"), MemoryError, "not enough memory"),
        (lambda: ms.encode(np.ones(4), "bf16"), ValueError, "does not fit in a byte"),
        (lambda: ms.decode(np.ones(4), "e4m3"), TypeError, "uint8"),
        (lambda: PACKED.dequantize(np.int8), TypeError, "not int8"),
        (lambda: PACKED.linear(np.ones(63)), ValueError, "cannot multiply"),
        (lambda: PACKED.linear(1.0), ValueError, "scalar"),
        (lambda: PACKED.dot(np.ones(64)), TypeError, "MxTensor"),
        (lambda: PACKED[4], IndexError, "range"),
        (lambda: PACKED[::2], IndexError, "step"),
        (
            lambda: ms.MxTensor.from_planes("mxfp4", [33], PACKED.elements, PACKED.scales),
            ValueError,
            "takes",
        ),
        (lambda: ms.set_num_threads(0), ValueError, "at least 1"),
    ],
)
def test_a_wrong_call_raises_a_fitting_exception(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


@pytest.mark.parametrize("axis", [0, 1])
def test_given_scales_round_as_ml_dtypes_does(axis):
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(6, 64)).astype(np.float32)
    codes = generator.integers(123, 130, (6, 2), np.uint8)
    scales = np.repeat(2.0 ** (codes - 127.0), 32, axis=1)
    expected = (rows / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(float) * scales
    found = ms.fake_quantize(rows if axis else rows.T, "mxfp4", axis=axis, scales=codes)
    assert np.array_equal(found if axis else found.T, expected)


def test_given_scales_and_their_factor_give_a_tensor_again():
    values = np.random.default_rng(0).normal(size=(4, 48)).astype(np.float32)
    packed = ms.quantize(values, "nvfp4")
    assert ms.quantize(values, "nvfp4", scales=packed.scales, factor=packed.factors[0]) == packed
    for wrong in [{"factor": 2.0}, {"scales": packed.scales, "scale_rule": "mse"}]:
        with pytest.raises(ValueError, match="given scales"):
            ms.quantize(values, "nvfp4", **wrong)


def test_position_and_overflow_are_those_of_the_library():
    values, options = np.full((2, 32), 1.25, np.float32), {"rounding": "stochastic", "seed": 1}
    assert ms.quantize(values[1], position=32, **options) == ms.quantize(values, **options)[1]
    large = np.full(32, 500.0, np.float32)
    assert np.isnan(ms.fake_quantize(large, "mxfp8", overflow="non-finite")).all()
