"""Arrays of numpy, torch and DLPack on their way to the native module and back."""

import sys
from typing import Any, TypeAlias

import numpy as np

#: A numpy array, a torch tensor, anything else with `__dlpack__`, or nested lists of numbers.
Array: TypeAlias = Any
#: A dtype of numpy, ml_dtypes or torch, or its name.
Dtype: TypeAlias = Any

WIDE_FLOATS = ("float64", "float32", "float16", "bfloat16")
_SHORT_NAMES = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_DLPACK_CPU = (1, 0)


def is_torch(value: object) -> bool:
    # Whoever holds a tensor has imported torch, so we never need to.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def name_of(dtype: Dtype) -> str:
    """numpy's name for a dtype, which torch and MLX share."""
    if isinstance(dtype, str):
        return _SHORT_NAMES.get(dtype, dtype)
    if isinstance(dtype, np.dtype | type):
        return np.dtype(dtype).type.__name__
    return str(dtype).rpartition(".")[2]


def lend(values: Array) -> object:
    """What the native module can read once. Wide floats on the CPU stay where they are."""
    if isinstance(values, np.ndarray):
        return _lend_numpy(values)
    if is_torch(values):
        return _lend_torch(values)
    if hasattr(values, "__dlpack__"):
        if values.__dlpack_device__()[0] == _DLPACK_CPU[0]:
            return values
        return values.__dlpack__(max_version=(1, 0), dl_device=_DLPACK_CPU)
    if isinstance(values, np.generic):
        return _lend_numpy(np.asarray(values))
    if isinstance(values, list | tuple | int | float):
        return np.asarray(values, np.float64)
    raise TypeError(f"expected an array, not {type(values).__name__}")


def _lend_numpy(values: np.ndarray) -> np.ndarray:
    dtype = values.dtype
    if dtype.itemsize == 1 and dtype.type.__name__.startswith("float"):
        return values.astype(np.float32)
    if dtype.isnative and values.flags.aligned:
        return values
    return values.astype(dtype.newbyteorder("="))


def _lend_torch(values: Any) -> object:
    torch = sys.modules["torch"]
    if not values.is_cpu:
        values = values.detach().cpu()
    if values.layout is not torch.strided:
        raise TypeError(f"expected a dense tensor, not one of layout {values.layout}")
    dtype, address = values.dtype, values.data_ptr()
    if not address and values.numel():
        raise TypeError(f"a {type(values).__name__} has no values of its own to read")
    if not dtype.is_floating_point:
        if dtype is not torch.uint8:
            raise TypeError(f"cannot read values of type {dtype}")
    elif dtype.itemsize == 1:
        values = values.detach().float()
    # DLPack knows nothing of a pending negation.
    elif values.is_neg() or address % dtype.itemsize:
        values = values.detach().resolve_neg().clone()
    return torch.to_dlpack(values)


def wide_type_of(values: Array) -> str:
    """The type in which results for these values are made."""
    name = name_of(getattr(values, "dtype", "float64"))
    return name if name in WIDE_FLOATS else "float32"


def as_dtype(bits: np.ndarray, dtype: Dtype) -> Any:
    """What the native module has made in `dtype`: a tensor if that is torch's, else an array."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(dtype, torch.dtype):
        return torch.from_numpy(bits.view(f"i{bits.itemsize}")).view(dtype)
    return bits.view(numpy_dtype(name_of(dtype)))


def numpy_dtype(name: str) -> np.dtype:
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def like(model: Array, values: np.ndarray) -> Any:
    """`values` in the kind of array, the dtype and the device of `model`."""
    if is_torch(model):
        return sys.modules["torch"].from_numpy(values).to(model.device, model.dtype)
    if isinstance(model, np.ndarray | np.generic):
        return values.astype(model.dtype, copy=False)
    if not hasattr(model, "__array_namespace__"):
        return values
    placement = {"device": model.device} if hasattr(model, "device") else {}
    return model.__array_namespace__().asarray(values, dtype=model.dtype, **placement)
