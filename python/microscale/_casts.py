"""`encode` and `decode`: casting arrays between number types, with no block scale."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import Array, Dtype, as_dtype, lend, name_of


def encode(values: Array, number_type: str) -> NDArray[np.uint8]:
    """The nearest codes of a number type such as `"e4m3"`, one in the low bits of each byte.

    Ties go to the even code, and values beyond the type's range saturate. ml_dtypes and torch lay
    codes out alike, so the result can be viewed as their dtype. `formats()` lists the types.

    >>> ms.encode([0.3, -1000.0], "e4m3")
    array([ 42, 254], dtype=uint8)
    """
    return _native.encode(lend(values), number_type)


def decode(codes: Array, number_type: str, dtype: Dtype = np.float32) -> Any:
    """The values of `uint8` codes, as a torch tensor if `dtype` is torch's.

    Bits of a byte above its code are ignored.

    >>> ms.decode(np.uint8([42, 254]), "e4m3").tolist()
    [0.3125, -448.0]
    """
    return as_dtype(_native.decode(lend(codes), number_type, name_of(dtype)), dtype)
