"""The one owner of a weight's casts, and of where its gradient goes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import compat
from ..backends import select
from ..backends.replay import replayed
from ..compat import fsdp
from ..formats import TiedTiles, Tiles
from ..ops import stages
from ..ops.library import Runner
from ..ops.stages import Factors, Gradient, Matrix, Storage
from .gathered import GatheredWeight
from .reduce_scatter import Reduction, reduction_of


class Policy(NamedTuple):
    """What a host allows. No cast outlives a backward pass, so none can go stale."""

    # Keep the input gradient's cast from the forward pass, at one byte a parameter.
    keep_casts: bool = True
    # Let the GEMM add to an fp32 `.grad`. DDP, which hooks into autograd's own addition, cannot.
    add_to_grad: bool = False
    # Under FSDP, what takes a gradient from the GEMM in autograd's place.
    reduction: Reduction | None = None

    def of(self, module: nn.Module) -> "Policy":
        """To keep a cast of FSDP's gathered weight would undo the resharding."""
        return Policy(False, False, reduction_of(module)) if fsdp.manages(module) else self


def _data(weight: Tensor) -> Tensor | Tiles:
    if type(weight) is nn.Parameter or type(weight) is Tensor:
        return weight
    if isinstance(weight := compat.shard_of(weight), GatheredWeight):
        return Tiles(weight.tile_values, weight.tile_scales)
    return compat.arrived(weight)


@replayed
def cast_matrix(run_on: Runner, matrix: Matrix, keep: bool) -> tuple[TiedTiles, Matrix]:
    """The forward GEMM's operand, and what to save for the input gradient."""
    forward, backward = stages.cast_weight(run_on, matrix, keep)
    return forward, Matrix(None, None, backward, matrix.storage) if keep else matrix


class Projection(NamedTuple):
    """The weight of one GEMM, in one or two parameters. Of a DTensor, it takes the shard."""

    parameters: Sequence[Tensor]
    storage: Storage
    policy: Policy

    def keeps_cast(self, for_input_grad: bool) -> bool:
        """A frozen weight keeps none: they are most of a model that is short of memory."""
        return self.policy.keep_casts and for_input_grad and self.parameters[0].requires_grad

    def matrix(self) -> Matrix:
        second = _data(self.parameters[1]) if len(self.parameters) > 1 else None
        return Matrix(_data(self.parameters[0]), second, None, self.storage)

    def cast(self, run_on: Runner, keep: bool) -> tuple[TiedTiles, Matrix]:
        return cast_matrix(run_on, self.matrix(), keep)

    def sink(self) -> "Sink":
        _, adds, reduction = self.policy
        is_direct = (adds or reduction is not None) and not torch.compiler.is_compiling()
        leaves = self.parameters if is_direct and all(p.is_leaf for p in self.parameters) else ()
        wraps = [compat.sharded_like(parameter) for parameter in self.parameters]
        return Sink(self.storage, self.parameters[0].dtype, leaves, wraps, reduction)


class Target(NamedTuple):
    """What a weight's gradient is written to. A replayed pass can take it."""

    storage: Storage
    dtype: torch.dtype
    grads: list[Any] | None  # where the GEMM puts it, if autograd does not get it
    adds: bool = True  # to what they hold


@replayed
def write_gradient(run_on: Runner, factors: Factors, target: Target) -> Gradient | None:
    """None if it went to the target's `grads`."""
    storage, dtype, grads, adds = target
    if grads is None:
        return stages.weight_grad(run_on, factors, storage, dtype)
    backend = select(factors.rows.values.device, run_on) if isinstance(run_on, str) else run_on
    stages.write_weight_grad(backend, factors, storage, grads, accumulate=adds)
    return None


class Sink(NamedTuple):
    """Where a projection's gradient goes. It holds no weight that was computed."""

    storage: Storage
    dtype: torch.dtype
    leaves: Sequence[Tensor]  # those whose gradients may skip autograd
    wraps: Sequence[Callable[[Tensor], Tensor] | None]
    reduction: Reduction | None = None

    def target(self, needs: Sequence[bool]) -> Target | None:
        """None if no parameter needs its gradient. Otherwise the caller must write to it."""
        if self.leaves and all(needs) and compat.fills_every_grad():
            return Target(self.storage, self.dtype, *self._past_autograd())
        return Target(self.storage, self.dtype, None) if any(needs) else None

    def _past_autograd(self) -> tuple[list[Tensor] | None, bool]:
        """A target's `grads` and `adds`."""
        if self.reduction is None:
            return _addable_grads(self.leaves), True
        if (parameters := self.reduction.take(self.leaves)) is None:
            return None, True
        if self.reduction.is_local and (grads := _addable_grads([p.sharded for p in parameters])):
            return grads, True
        return self.reduction.inputs(parameters)

    def for_autograd(self, fresh: Any) -> list[Tensor | None]:
        """From `write_gradient`: one for each parameter, or None where nothing is left to do."""
        if fresh is None:
            return [None] * len(self.wraps)
        return [
            grad if wrap is None else wrap(grad)
            for grad, wrap in zip(fresh, self.wraps)  # noqa: B905
        ]

    def gradients(
        self, run_on: Runner, factors: Factors, needs: Sequence[bool]
    ) -> list[Tensor | None]:
        target = self.target(needs)
        fresh = None if target is None else write_gradient(run_on, factors, target)
        return self.for_autograd(fresh)


def _addable_grads(leaves: Sequence[Tensor]) -> list[Tensor] | None:
    if any(map(compat.has_gradient_hooks, leaves)):  # they would not be called
        return None
    grads = [compat.shard_of(leaf.grad) for leaf in leaves]
    return grads if all(map(_is_addable, grads)) else None


def _is_addable(grad: Any) -> bool:
    is_fp32 = type(grad) is Tensor and grad.dtype == torch.float32
    return is_fp32 and grad.is_contiguous() and grad.data_ptr() % 16 == 0
