"""The solver's linear algebra, on the device: the Hessian, its factor, the least-squares fit, and
the error feedback between tiles of channels. The library rounds each tile, for every grid alike.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._projections import NonFinite, on_host, times

#: The input channels that go to the host at a time. Longer tiles leave more of the products to it.
TILE_LEN = 512
#: The sweeps of coordinate descent over all tiles. Each tile is swept until it rests.
_SWEEPS = 3


class Factor:
    """The Cholesky factor of `H + Λ`, with channels in the order of rounding."""

    def __init__(self, hessian: Tensor, group_len: int, tokens: int) -> None:
        activity = on_host(hessian.diagonal())
        if not hessian.diagonal().isfinite().all():
            raise NonFinite("some of its inputs are NaN or infinite")
        self.channels = _native.act_order(activity, group_len)
        self.order = torch.tensor(self.channels, device=hessian.device)
        for damping in _native.dampings(activity, tokens):
            self.damping = torch.from_numpy(damping).to(hessian.device)
            damped = hessian[self.order[:, None], self.order]
            damped.diagonal().add_(self.damping[self.order])
            # A symmetric matrix is its own transpose, which LAPACK can factor in place.
            failure = torch.zeros((), dtype=torch.int32, device=hessian.device)
            self.lower, _ = torch.linalg.cholesky_ex(damped.T, out=(damped.T, failure))
            if not failure:
                return
        raise NonFinite("its Hessian is not positive definite")

    def divide(self, rows: Tensor) -> Tensor:
        """`rows (H + Λ)⁻¹`."""
        half = torch.linalg.solve_triangular(self.lower, rows[:, self.order].T, upper=False)
        solved = torch.linalg.solve_triangular(self.lower.T, half, upper=True)
        return solved.T[:, self.order.argsort()]

    def residual_activity(self) -> Tensor:
        """For each channel, what an error of power 1 in its weight adds to the squared error of the
        outputs, once the channels that are rounded later have made up for it."""
        roots = self.damping[self.order].sqrt().diag()
        shares = torch.linalg.solve_triangular(self.lower, roots, upper=False).square_().sum(1)
        return (self.lower.diagonal().square() * (1 - shares).clamp(min=0))[self.order.argsort()]


class Solver:
    """Solves the projections that read the same inputs, once all of these have been added."""

    def __init__(self, inputs: int, device: torch.device) -> None:
        self._hessian = torch.zeros(inputs, inputs, device=device)
        self._tiles = [slice(at, min(at + TILE_LEN, inputs)) for at in range(0, inputs, TILE_LEN)]
        self._factor: tuple[int, Factor] | None = None
        self._tokens = 0

    def add(self, x: Tensor) -> None:
        """Adds to the lower half of `H = XᵀX`."""
        self._tokens += len(x)
        for tile in self._tiles:
            self._hessian[tile, : tile.stop] += times(x[:, tile].T, x[:, : tile.stop])

    def reordered(self, order: Tensor) -> "Solver":
        """The same problem, with its input channels in this order."""
        self._mirror()
        other = copy.copy(self)
        other._hessian, other._factor = self._hessian[order[:, None], order], None
        return other

    def factor(self, group_len: int) -> Factor:
        if self._factor is None or self._factor[0] != group_len:
            self._factor = None
            self._mirror()
            self._factor = group_len, Factor(self._hessian, group_len, self._tokens)
        return self._factor[1]

    def solve(
        self,
        weight: Tensor,
        residual_correlation: Tensor | None,
        treatment: _native.Treatment,
        amax: float,
        fisher: list[Any],
        tick: Callable[[], object],
    ) -> tuple[_native.Quantized, Tensor]:
        """The codes of `weight`, and their values. `amax` bounds it for NVFP4's global scale, and
        `fisher` has the blocks of its outputs' Fisher matrix, if that is known."""
        factor, ideal = self.factor(treatment.group_len), weight
        if residual_correlation is not None:
            share = treatment.fit_share(self._tokens, weight.shape[1])
            ideal = weight + factor.divide(residual_correlation).mul_(share)
        if not ideal.isfinite().all():
            raise NonFinite("some of its inputs or targets are NaN or infinite")
        rounding, values = treatment.begin(on_host(ideal), amax, fisher), torch.empty_like(ideal)
        while wave := rounding.next_wave():
            outputs, moved = wave
            if fisher:
                ideal = torch.from_numpy(moved).view(len(outputs), -1).to(values.device)
            rounded = self._round(rounding, factor, ideal, tick)
            self._refine(rounding, factor, ideal, rounded, tick)
            values[outputs] = rounded
        return rounding.finish(), values

    def _mirror(self) -> None:
        for tile in self._tiles:
            self._hessian[: tile.start, tile] = self._hessian[tile, : tile.start].T

    def _round(
        self, rounding: _native.Rounding, factor: Factor, ideal: Tensor, tick: Callable[[], object]
    ) -> Tensor:
        """GPTQ. A tile whose weights have taken over the errors of the later ones is a problem of
        its own."""
        errors, values = ideal[:, factor.order], torch.empty_like(ideal)
        for tile in reversed(self._tiles):
            tick()
            lower = factor.lower[tile, tile]
            inherited = errors[:, tile.stop :] @ factor.lower[tile.stop :, tile]
            shift = torch.linalg.solve_triangular(lower, inherited, upper=False, left=False)
            weights = on_host(errors[:, tile] + shift)
            rounding.round(factor.channels[tile], on_host(lower.T), weights)
            rounded = torch.from_numpy(weights).to(ideal.device)
            values.index_copy_(1, factor.order[tile], rounded)
            errors[:, tile] -= rounded
        return values

    def _refine(
        self,
        rounding: _native.Rounding,
        factor: Factor,
        ideal: Tensor,
        values: Tensor,
        tick: Callable[[], object],
    ) -> None:
        """Coordinate descent, which changes `values` in place."""
        errors = ideal - values
        gradients = (errors @ self._hessian).addcmul_(errors, factor.damping)
        for tile in self._tiles * (_SWEEPS if len(self._tiles) > 1 else 1):
            tick()
            moves = on_host(gradients[:, tile].clone())
            damped = self._hessian[tile, tile] + factor.damping[tile].diag()
            rounding.refine(tile.start, on_host(damped), moves)
            steps = torch.from_numpy(moves).to(ideal.device)
            values[:, tile] += steps
            gradients[:, tile].addcmul_(steps, factor.damping[tile], value=-1)
            # Few weights move, which only a CPU gains from.
            gradients.addmm_(
                steps.to_sparse() if steps.is_cpu else steps, self._hessian[tile], alpha=-1
            )
