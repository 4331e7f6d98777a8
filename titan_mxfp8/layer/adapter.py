"""A LoRA adapter on one projection of the experts.

R routed rows, E experts, N and C the outputs and inputs of the projection, r the adapter's rank.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat import arrived
from ..formats import BLOCK, Routing, TiedRows, as_striped
from ..ops.adapters import factor_grad, low_rank, sum_rows
from ..ops.library import Runner, runner
from ..ops.records import layout_of
from . import backward
from .checks import FLOATS, check_devices, check_shape, check_tensor


def as_halves(x: Tensor) -> Tensor:
    """The inverse of `as_striped`."""
    return x.unflatten(1, (-1, 2, BLOCK)).transpose(1, 2).flatten(1, 3)


class Adapter(NamedTuple):
    """Stands for `scale * second @ first` added to a weight [E, N, C].

    It has GEMMs of its own. The sum, cast to MXFP8, would lose all of it that is under half a step.
    """

    first: Tensor  # [E, r, C]
    second: Tensor  # [E, N, r]
    scale: float = 1.0

    def transposed(self) -> "Adapter":
        return Adapter(self.second.mT, self.first.mT, self.scale)

    def check(self, weight: Tensor, flipped: bool) -> None:
        (E, N, C), (first, second, _) = weight.shape, self
        N, C = (C, N) if flipped else (N, C)
        for name, factor in (("an adapter's first factor", first), ("its second", second)):
            check_tensor(name, factor, "ENC", (*FLOATS, torch.float16))
        check_shape("an adapter's first factor", first, (E, second.shape[2], C), "its weight")
        check_shape("an adapter's second factor", second, (E, N, first.shape[1]), "its weight")
        check_devices(weight=weight, adapter=first, its_second_factor=second)

    def packed(self, striped: bool = False) -> "Adapter":
        """As the GEMMs read it. `striped` deals the halves of N out in turns of 32."""
        second = as_striped(self.second) if striped else self.second
        return Adapter(self.first.contiguous(), second.contiguous(), self.scale)

    def inner(self, run_on: Runner, a_RC: Tensor | TiedRows, routing: Routing) -> Tensor:
        """[R, r]. If the routing has slots, `a_RC` holds tokens."""
        return low_rank(run_on, a_RC, self.first, self.scale, None, routing)

    def outer(
        self, run_on: Runner, inner_Rr: Tensor, base_RN: Tensor | None, rows: Routing
    ) -> Tensor:
        return low_rank(run_on, inner_Rr, self.second, 1.0, base_RN, rows)

    def backward(
        self,
        run_on: Runner,
        a_RC: Tensor | TiedRows,
        inner_Rr: Tensor,
        grad_RN: Tensor | TiedRows,
        base_RC: Tensor | None,
        routings: tuple[Routing, Routing],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of its input's rows, added to `base_RC`, and of its factors.

        `routings` are those of its input and of its output.
        """
        back, (before, after) = self.transposed(), routings
        inner_grad_Rr = back.inner(run_on, grad_RN, after)
        return (
            back.outer(run_on, inner_grad_Rr, base_RC, Routing(before.offs_E)),
            factor_grad(run_on, a_RC, inner_grad_Rr, before, back.second).mT,
            factor_grad(run_on, grad_RN, inner_Rr, after, self.second),
        )


class _Saved(NamedTuple):
    a_RC: Tensor
    inner_Rr: Tensor
    adapter: Adapter
    before: Routing
    after: Routing


_SAVED = layout_of(_Saved)


def _summed(run_on: Runner, rows_RN: Tensor, routing: Routing, dtype: torch.dtype) -> Tensor:
    return rows_RN if routing.row_TK is None else sum_rows(run_on, rows_RN, routing, dtype)


class _Change(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], a_RC: Tensor, *factors: Tensor) -> Tensor:
        ctx.backend, scale, before, after, dtype = call
        a_RC, adapter = arrived(a_RC), Adapter(factors[0], factors[1], scale)
        run_on = runner(ctx.backend, a_RC, *factors)
        inner_Rr = adapter.inner(run_on, a_RC, before)
        backward.save(ctx, _Saved(a_RC, inner_Rr, adapter, before, after), _SAVED)
        out_RN = adapter.outer(run_on, inner_Rr, None, Routing(before.offs_E))
        return _summed(run_on, out_RN, after, dtype)

    @staticmethod
    def backward(ctx: Any, grad_RN: Tensor) -> tuple[Tensor | None, ...]:
        backward.refuse_second_order()
        a_RC, inner_Rr, adapter, before, after = backward.saved(ctx, _SAVED)
        grad_RN = arrived(grad_RN)
        run_on = runner(ctx.backend, grad_RN)
        grad_RC, *grads = adapter.backward(run_on, a_RC, inner_Rr, grad_RN, None, (before, after))
        return None, _summed(run_on, grad_RC, before, a_RC.dtype), *grads


def change(
    a_RC: Tensor,
    adapter: Adapter,
    slots: Routing,
    dtype: torch.dtype,
    backend: str,
    to_tokens: bool,
) -> Tensor:
    """What the adapter adds to a `product` with these arguments."""
    first, second, scale = adapter.packed()
    rows = Routing(slots.offs_E)
    before, after = (rows, slots) if to_tokens else (slots, rows)
    return _Change.apply((backend, scale, before, after, dtype), a_RC, first, second)
