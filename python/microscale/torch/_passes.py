"""Forward passes that calibration can hold at any product, and let go on from there."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._paging import Activations, Pager, storages_in
from ._projections import Experts, Projection
from ._weight import Weight
from ._wiring import PRODUCTS, QUERIES

#: What may lie between a product and its first use, if it makes no copy.
_VIEWS = {"__get__", "view", "reshape", "contiguous", "to", "float", "dropout"}
_SUMS = {"add", "add_", "__add__", "__iadd__", "__radd__"}
_SCALINGS = {"mul", "__mul__", "__rmul__"}
#: What a norm begins with.
_NORMS = {"pow", "__pow__", "square", "layer_norm", "rms_norm"}


@dataclass(eq=False)
class Visit:
    """A product with weights that are yet to be quantized.

    Zeros stand in for it while the pass goes on through sums, such as that with a residual stream.
    """

    target: Projection | Experts
    input: Tensor
    #: Each token's experts and their weights.
    routing: tuple[Tensor, ...] = ()
    #: The tensors that the product is still to be added to, each with its factor.
    terms: list[tuple[Tensor, float]] = field(default_factory=list)
    #: The term that the model goes on with, if a norm is likely to divide it by its size.
    total: tuple[Tensor, float] | None = None
    #: The product, if the pass is held before it has made any term.
    output: Tensor | None = None

    def fill(self, product: Tensor) -> None:
        if not self.terms:
            self.output = product
        for term, factor in self.terms:
            with torch.inference_mode(term.is_inference()), torch.no_grad():
                term.add_(product.reshape(term.shape), alpha=factor)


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

    def __init__(
        self, call: Callable[[], object], rng: RngState, pager: Pager, is_original: bool
    ) -> None:
        super().__init__(daemon=True)
        self.is_original = is_original
        #: The product that the pass is held at, or is about to be. Its owner must fill it.
        self.visit: Visit | None = None
        self.activations = Activations()
        self.pager = pager
        #: Whether the function that is running gives a product back as it gets it.
        self.may_defer = True
        self._call = call
        self._rng = rng
        self._may_run = threading.Semaphore(0)
        self._has_stopped = threading.Semaphore(0)
        self._is_abandoned = False
        self._error: BaseException | None = None

    @contextmanager
    def resident(self) -> Iterator[None]:
        """Has the pass's tensors on their device."""
        self.pager.restore(self.activations.storages())
        yield
        self.pager.release(self.activations)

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

    def wait_for(self, visit: Visit, outputs: int, may_defer: bool) -> Tensor:
        """For the pass itself to call, in place of a product."""
        self.activations.add(storages_in([visit.input]))
        if not (may_defer and self.may_defer):
            self.visit = visit
            self.hold()
            assert visit.output is not None
            return visit.output
        output = visit.input.new_zeros(*visit.input.shape[:-1], outputs)
        visit.terms.append((output, 1.0))
        self.visit = visit
        return output

    def hold(self) -> None:
        """For the pass itself to call. It returns at once if there is no visit."""
        if self.visit is None:
            return
        self._has_stopped.release()
        if not self._is_abandoned:
            self._may_run.acquire()
        self.visit = None
        if self._is_abandoned:
            raise _Abandoned

    def run(self) -> None:
        try:
            with torch.no_grad():
                with _Watching(self):
                    self._call()
                self.hold()
        except _Abandoned:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self._has_stopped.release()


class _Watching(TorchFunctionMode):
    """Notes the tensors that a pass makes, and holds it before it uses a missing product."""

    def __init__(self, owner: Pass) -> None:
        super().__init__()
        self.owner = owner

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        owner, kwargs = self.owner, kwargs or {}
        name = getattr(function, "__name__", "")
        if name in QUERIES:
            return function(*args, **kwargs)
        given = storages_in([*args, *kwargs.values()])

        def call() -> Any:
            # It may be given what the model has kept of another pass.
            owner.pager.restore(given)
            owner.may_defer = name in PRODUCTS and not isinstance(args[0], Weight)
            result = function(*args, **kwargs)
            owner.may_defer = True
            owner.activations.add(s for s in storages_in([result]) if s not in given)
            return result

        if visit := owner.visit:
            is_followed, result = _follow(visit, call, name, args, kwargs, given)
            if is_followed:
                return result
            owner.hold()
        before, result = owner.visit, call()
        if (
            owner.visit
            and owner.visit is not before
            and not _is_view(result, owner.visit.terms[0][0])
        ):
            owner.hold()
            return call()
        return result


def _follow(
    visit: Visit, call: Callable[[], Any], name: str, args: Any, kwargs: Any, given: list[Any]
) -> tuple[bool, Any]:
    """Makes a call that can go ahead without the product, and gives its result."""
    writes = name.endswith("_") and not name.endswith("__") or name in ("__iadd__", "__setitem__")
    touched = [term for term in visit.terms if term[0].untyped_storage() in given]
    writes = writes or "out" in kwargs or kwargs.get("inplace", False)
    if writes and any(storage in given for storage in storages_in([visit.input, visit.routing])):
        return False, None
    if not touched:
        is_apart = not any(isinstance(argument, Weight) for argument in args)
        return is_apart, call() if is_apart else None

    term, factor = touched[0]
    others = [argument for argument in args if not _is_view(argument, term)]
    if len(touched) > 1 or len(others) != len(args) - 1:
        return False, None
    if name in _VIEWS:
        result = call()
        return not isinstance(result, Tensor) or _is_view(result, term), result
    if name in _NORMS and args[0].shape[-1] == term.shape[-1]:
        visit.total = visit.total or (term, factor)
    if kwargs or len(others) != 1:
        return False, None
    (other,) = others
    shape = (args[1] if other is args[0] else args[0]).shape
    if name in _SCALINGS and isinstance(other, int | float) and other != 0:
        result = call()
        visit.terms.append((result, factor * other))
        return True, result
    if name in _SUMS and type(other) is Tensor and other.shape == shape and len(set(given)) == 2:
        result = call()
        visit.total = result, factor
        if not _is_view(result, term):
            visit.terms.append(visit.total)
        return True, result
    return False, None


def _is_view(tensor: Any, output: Tensor) -> bool:
    """Whether it has all values of `output`, in their order and their place."""
    return tensor is output or (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and output.is_contiguous()
        and (tensor.numel(), tensor.dtype) == (output.numel(), output.dtype)
        and tensor.data_ptr() == output.data_ptr()
    )


def copied_to(device: torch.device, batch: Any) -> Any:
    """A batch that one pass may change as it likes."""
    if isinstance(batch, Tensor):
        return batch.detach().to(device, copy=True)
    if isinstance(batch, Mapping):
        return {key: copied_to(device, value) for key, value in batch.items()}
    if type(batch) in (list, tuple):
        return type(batch)(copied_to(device, value) for value in batch)
    if isinstance(batch, tuple) and hasattr(batch, "_make"):
        return batch._make(copied_to(device, value) for value in batch)
    return batch
