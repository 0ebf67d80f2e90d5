"""Room for activations. What does not fit on the device goes to the host, and then to disk."""

import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from .. import _native

#: Smaller tensors stay where they are.
_SMALL_BYTES = 1 << 16


def host_bytes() -> int:
    """The memory that this process may use."""
    has_sysconf = hasattr(os, "sysconf")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if has_sysconf else 16 << 30
    return min(physical, _native.memory_limit() or physical)


def free_bytes(device: torch.device) -> int:
    """The memory of a device that is still to be had. Half of the host's is left to others."""
    if device.type == "cpu":
        return host_bytes() // 2
    module = torch.get_device_module(device)
    if device.type == "mps":
        return int(module.recommended_max_memory() - module.current_allocated_memory())
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return int(module.mem_get_info(device)[0] + cached)


class Spill:
    """Keeps tensors off their device. Its file has no name, so not even a killed run leaves it."""

    def __init__(self, undo: ExitStack) -> None:
        self._host_room = host_bytes() // 2
        self._file = undo.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        #: The offsets of unused places in the file, by their size.
        self._holes: dict[int, list[int]] = defaultdict(list)

    def put(self, tensor: Tensor) -> Callable[[], Tensor]:
        """A function that gives the values back, on the CPU."""
        copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        size, dtype, shape = copy.nbytes, copy.dtype, copy.shape
        if tensor.device.type not in ("cpu", "mps") and size <= self._host_room:
            self._host_room -= size
            weakref.finalize(copy, self._give_back, size)
            return lambda: copy
        file, holes = self._file, self._holes[size]
        offset = file.seek(holes.pop()) if holes else file.seek(0, os.SEEK_END)
        file.write(copy.flatten().view(torch.uint8).numpy().data)

        def read() -> Tensor:
            values = torch.empty(size, dtype=torch.uint8, device="cpu")
            file.seek(offset)
            file.readinto(values.numpy().data)
            return values.view(dtype).view(shape)

        weakref.finalize(read, holes.append, offset)
        return read

    def _give_back(self, size: int) -> None:
        self._host_room += size


class Activations:
    """The memory of the tensors that one forward pass has made and still holds, in their order.

    Beside its place in the model's code, that is all of the pass's state.
    """

    def __init__(self) -> None:
        self._storages: weakref.WeakValueDictionary[int, UntypedStorage] = (
            weakref.WeakValueDictionary()
        )

    def add(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            self._storages.setdefault(id(storage), storage)

    def storages(self) -> list[UntypedStorage]:
        return list(self._storages.values())

    def save(self, file: BinaryIO) -> None:
        storages = self.storages()
        np.save(file, [storage.nbytes() for storage in storages])
        for storage in storages:
            np.save(file, _bytes_of(storage).to("cpu", copy=True).numpy())

    def load(self, file: BinaryIO) -> None:
        """Takes the values that a pass had when it was saved at the same place."""
        storages = self.storages()
        if np.load(file).tolist() != [storage.nbytes() for storage in storages]:
            raise ValueError("the model's state is not that of the kept work; delete that")
        for storage in storages:
            _bytes_of(storage).copy_(torch.from_numpy(np.load(file)))


class Pager:
    """Empties the storages of waiting passes while all together take more than `room` bytes."""

    def __init__(self, room: int, undo: ExitStack) -> None:
        self.room = room
        self._spill = Spill(undo)
        self._resident: dict[Activations, int] = {}
        self._total = 0
        self._evicted: weakref.WeakKeyDictionary[UntypedStorage, Callable[[], Tensor]] = (
            weakref.WeakKeyDictionary()
        )
        # A model may have kept a tensor of a pass, such as a table of positions.
        undo.callback(lambda: self.restore(list(self._evicted)))

    @property
    def is_paging(self) -> bool:
        return bool(self._evicted)

    def restore(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages if self._evicted else ():
            if read := self._evicted.pop(storage, None):
                values = read()
                _bytes_of(storage.resize_(len(values))).copy_(values)

    def release(self, activations: Activations) -> None:
        """Notes that a pass waits."""
        large = [s for s in activations.storages() if s.nbytes() >= _SMALL_BYTES and s.resizable()]
        self._total -= self._resident.pop(activations, 0)
        size = sum(storage.nbytes() for storage in large)
        if self._total + size <= self.room:
            self._resident[activations] = size
            self._total += size
            return
        for storage in large:
            self._evicted[storage] = self._spill.put(_bytes_of(storage))
            storage.resize_(0)


def storages_in(values: Iterable[object]) -> list[UntypedStorage]:
    """Those of the plain tensors among some values, and in their lists."""
    found = []
    for value in values:
        if type(value) in (Tensor, torch.nn.Parameter):
            assert isinstance(value, Tensor)
            if value.layout is torch.strided:
                found.append(value.untyped_storage())
        elif isinstance(value, list | tuple):
            found += storages_in(value)
    return found


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
