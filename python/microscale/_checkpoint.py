"""`open` reads tensors from a checkpoint in any layout, and `save` writes safetensors."""

from __future__ import annotations

import json
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from . import _native
from ._arrays import Array, Dtype, as_dtype, is_torch, name_of
from ._options import Size, StrPath, flags
from ._tensor import MxTensor, ends_of, inner_of

#: safetensors' name for each numpy dtype. No float holds all values of these.
_EXACT_TYPES = {"bool": "BOOL", "complex64": "C64"} | {
    f"{sign}int{bits}": f"{sign.upper() or 'I'}{bits}"
    for sign in ["", "u"]
    for bits in [8, 16, 32, 64]
}
_FLOAT_TYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
}
EXACT_DTYPES = {stored: name for name, stored in _EXACT_TYPES.items()}


@dataclass(frozen=True)
class TensorInfo:
    """What the headers say about one tensor, however many stored ones hold it."""

    name: str
    shape: tuple[int, ...]
    #: The format and the axis of its blocks, if `Checkpoint.tensor` can read it.
    format: str | None
    axis: int | None
    #: The type as safetensors names it, such as `"BF16"`, unless it is quantized.
    stored_type: str | None
    #: How it is stored, for people.
    encoding: str
    #: Its size in the files.
    bytes: int


def parse_config(text: str) -> dict[str, Any]:
    """transformers saves infinity and NaN as `{"__float__": "Infinity"}`."""

    def untagged(keys: dict[str, Any]) -> Any:
        return float(keys["__float__"]) if keys.keys() == {"__float__"} else keys

    return dict(json.loads(text, object_hook=untagged))


class Checkpoint:
    """A model or a file of tensors, in any layout. `open` makes one."""

    def __init__(self, source: StrPath) -> None:
        self._opened: _native.Checkpoint | None = opened(source)

    @property
    def path(self) -> Path:
        """The local file or folder."""
        return self._inner.path

    @property
    def layout(self) -> str:
        """The layout that was detected, such as `"compressed-tensors"`."""
        return self._inner.layout

    def config(self) -> dict[str, Any] | None:
        """The folder's `config.json`, if it has one."""
        text = self._inner.config_json()
        return None if text is None else parse_config(text)

    def metadata(self) -> dict[str, str]:
        """What the headers of safetensors files hold, but for `format` and a layout's own keys."""
        return self._inner.metadata()

    def keys(self) -> list[str]:
        """The names that the tensors would have in a dense checkpoint, in order."""
        return self._inner.names()

    def info(self, name: str) -> TensorInfo:
        """Describes a tensor without reading it."""
        fields = self._inner.info(name)
        return TensorInfo(shape=tuple(fields.pop("shape")), **fields)

    def tensor(self, name: str, part: slice | None = None) -> MxTensor:
        """Reads a quantized tensor as it is stored, or only `tensor[part]`."""
        return MxTensor(self._inner.tensor(name, self._ends(name, part)))

    def array(self, name: str, part: slice | None = None, *, dtype: Dtype = None) -> Any:
        """Reads any tensor, or the same part as `tensor` would, as values.

        They are `float32` by default, but for integers and booleans, which keep their type. A
        `dtype` of torch gives a torch tensor.
        """
        info = self.info(name)
        if dtype is None and info.stored_type in EXACT_DTYPES:
            values = (
                self._inner.bytes(name).view(EXACT_DTYPES[info.stored_type]).reshape(info.shape)
            )
            return values if part is None else values[slice(*ends_of(part, len(values)))]
        dtype = np.float32 if dtype is None else dtype
        return as_dtype(self._inner.array(name, self._ends(name, part), name_of(dtype)), dtype)

    def close(self) -> None:
        """Closes the files. What has been read stays valid."""
        self._opened = None

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self.keys())

    def __repr__(self) -> str:
        if self._opened is None:
            return "<closed Checkpoint>"
        return f"<Checkpoint {str(self.path)!r}: {self.layout}, {len(self)} tensors>"

    @property
    def _inner(self) -> _native.Checkpoint:
        if self._opened is None:
            raise ValueError("the checkpoint is closed")
        return self._opened

    def _ends(self, name: str, part: slice | None) -> tuple[int, int] | None:
        info = self.info(name)
        if part is None:
            return None
        if len(info.shape) < 2:
            raise IndexError(f"{name!r} has shape {info.shape}, and so no rows to choose from")
        return ends_of(part, info.shape[1 if info.axis == 0 else 0])


def open(source: StrPath) -> Checkpoint:
    """Opens a folder, a `.safetensors` or `.gguf` file, or a Hugging Face id, in any layout.

    It reads and checks the headers only. A name that the checkpoint lacks is a `KeyError`.

    >>> with ms.open("fixtures/layouts/gpt-oss/model") as checkpoint:
    ...     experts = checkpoint.tensor("model.layers.0.mlp.experts.down_proj")
    ...     norm = checkpoint.array("model.norm.weight")
    >>> experts.format, experts[1].shape, norm.shape
    ('mxfp4', (32, 64), (64,))
    """
    return Checkpoint(source)


def opened(source: StrPath) -> _native.Checkpoint:
    checkpoint = _native.Checkpoint(source)
    if checkpoint.warning:
        warnings.warn(checkpoint.warning, stacklevel=3)
    return checkpoint


def save(
    out: StrPath,
    tensors: Mapping[str, MxTensor | Array],
    *,
    force: bool = False,
    max_shard_size: Size | None = None,
) -> None:
    """Saves quantized tensors and arrays of any type, in the native layout.

    `out` is one file if it ends in `.safetensors`, and else a folder. It appears whole or not at
    all, and replaces nothing without `force`.

    >>> weight = ms.quantize(np.full((2, 40), 0.75))
    >>> ms.save(folder / "layer.safetensors", {"weight": weight, "bias": torch.zeros(2)})
    >>> ms.open(folder / "layer.safetensors").tensor("weight") == weight
    True
    """
    target = flags(out, force=force, max_shard_size=max_shard_size)
    _native.save(target, [(name, _stored(name, tensor)) for name, tensor in tensors.items()])


def _stored(name: str, tensor: Any) -> _native.Tensor | tuple[str, tuple[int, ...], np.ndarray]:
    if isinstance(tensor, MxTensor):
        return inner_of(tensor)
    if _is_foreign_bfloat16(tensor):
        # numpy takes no such type from another library, but it takes the bits.
        bits = np.asarray(tensor.view(tensor.__array_namespace__().uint16))
        return _FLOAT_TYPES["bfloat16"], bits.shape, _bytes_of(bits)
    if not is_torch(tensor):
        is_foreign = not hasattr(tensor, "__array__") and hasattr(tensor, "__dlpack__")
        tensor = np.from_dlpack(tensor) if is_foreign else np.asarray(tensor)
    dtype = str(tensor.dtype).removeprefix("torch.") if is_torch(tensor) else tensor.dtype.name
    stored_type = _FLOAT_TYPES.get(dtype) or _EXACT_TYPES.get(dtype)
    if stored_type is None:
        raise TypeError(f"cannot save {name!r}: safetensors has no type {dtype}")
    return stored_type, tuple(tensor.shape), _bytes_of(tensor)


def _is_foreign_bfloat16(tensor: Any) -> bool:
    if isinstance(tensor, np.ndarray | np.generic) or not hasattr(tensor, "__array_namespace__"):
        return False
    return name_of(tensor.dtype) == "bfloat16"


def _bytes_of(tensor: Any) -> np.ndarray:
    if not is_torch(tensor):
        return (
            np.ascontiguousarray(tensor, tensor.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
        )
    values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return np.asarray(values.as_strided([values.numel()], [1]).view(sys.modules["torch"].uint8))
