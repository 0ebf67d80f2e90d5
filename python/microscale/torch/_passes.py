"""Forward passes that calibration can pause at any linear layer, and resume from there."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

#: What may lie between a product and its first use, if it makes no copy.
_NO_USES = {"__get__", "size", "dim", "view", "reshape", "contiguous", "to", "dropout"}
_SUMS = {"add", "add_", "__add__", "__iadd__", "__radd__"}


@dataclass
class Visit:
    """A product with a matrix that is yet to be quantized."""

    matrix: Any
    input: torch.Tensor
    #: By the original matrix, and with the layer's bias once that has been added.
    output: torch.Tensor
    #: Called when the pass goes on, and may mend the output in place.
    mend: Callable[[], object]
    #: What the output is about to be added to, such as a residual stream.
    stream: torch.Tensor | None = None


class RngState:
    """The state of torch's random numbers, on the CPU and on one device."""

    def __init__(self, device: torch.device, seed: int) -> None:
        devices = {torch.device("cpu"), device}
        self._states = {
            device: torch.Generator(device).manual_seed(seed).get_state() for device in devices
        }

    def swap(self) -> None:
        """Exchanges this state with torch's current one."""
        for device, state in self._states.items():
            if device.type == "cpu":
                self._states[device] = torch.get_rng_state()
                torch.set_rng_state(state)
            else:
                module = torch.get_device_module(device)
                self._states[device] = module.get_rng_state(device)
                module.set_rng_state(state, device)


class _Abandoned(BaseException):
    """Unwinds a pass, past any `except Exception` of the model's."""


class Pass(threading.Thread):
    """One forward pass. It is a thread only to have a stack: it runs only while its owner waits."""

    def __init__(self, call: Callable[[], object], rng: RngState, is_original: bool) -> None:
        super().__init__(daemon=True)
        self.is_original = is_original
        #: The product that the pass is held at, or is about to be.
        self.visit: Visit | None = None
        self._call = call
        self._rng = rng
        self._may_run = threading.Semaphore(0)
        self._has_stopped = threading.Semaphore(0)
        self._is_abandoned = False
        self._error: BaseException | None = None

    def advance(self) -> None:
        """Lets it run until it is held again or ends, and raises what it raises."""
        self._rng.swap()
        try:
            if self.ident is None:
                self.start()
            else:
                self._may_run.release()
            self._has_stopped.acquire()
        finally:
            self._rng.swap()
        if self._error is not None:
            raise self._error

    def abandon(self) -> None:
        self._is_abandoned = True
        self._may_run.release()
        if self.ident is not None:
            self.join()

    def hold(self) -> None:
        """For the pass itself to call. It returns at once if there is no visit."""
        if self.visit is None:
            return
        self._has_stopped.release()
        if not self._is_abandoned:
            self._may_run.acquire()
        visit, self.visit = self.visit, None
        if self._is_abandoned:
            raise _Abandoned
        with torch.inference_mode(visit.output.is_inference()), torch.no_grad():
            visit.mend()

    def run(self) -> None:
        try:
            with torch.no_grad():
                with _HoldingAtFirstUse(self):
                    self._call()
                self.hold()
        except _Abandoned:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self._has_stopped.release()


class _HoldingAtFirstUse(TorchFunctionMode):
    """Holds a pass at the call after a product, which alone shows an add to a residual stream."""

    def __init__(self, owner: Pass) -> None:
        super().__init__()
        self.owner = owner

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        visit, kwargs = self.owner.visit, kwargs or {}
        if visit is None:
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name in _NO_USES:
            result = function(*args, **kwargs)
            if not isinstance(result, torch.Tensor) or _is_view(result, visit.output):
                return result
        elif name in _SUMS and len(args) == 2 and not kwargs:
            visit.stream = _other_term(args[0], args[1], visit.output)
        self.owner.hold()
        return function(*args, **kwargs)


def _other_term(first: Any, second: Any, output: torch.Tensor) -> torch.Tensor | None:
    term, other = (first, second) if _is_view(first, output) else (second, first)
    is_sum = _is_view(term, output) and type(other) is torch.Tensor and other.shape == term.shape
    return other.reshape(output.shape) if is_sum else None


def _is_view(tensor: Any, output: torch.Tensor) -> bool:
    """Whether it has all values of `output`, in their order and their place."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return (
        is_plain
        and tensor.is_contiguous()
        and tensor.numel() == output.numel()
        and tensor.data_ptr() == output.data_ptr()
    )


def copied_to(device: torch.device, batch: Any) -> Any:
    """A batch that one pass may change as it likes."""
    if isinstance(batch, torch.Tensor):
        return batch.detach().to(device, copy=True)
    if isinstance(batch, Mapping):
        return {key: copied_to(device, value) for key, value in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(copied_to(device, value) for value in batch)
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(copied_to(device, value) for value in batch)
    return batch
