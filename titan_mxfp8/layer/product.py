"""One projection with its gradients: what `linear`, `grouped_mm` and unfused experts share.

M rows, C inputs, N outputs.
"""

from __future__ import annotations  # or each call would evaluate those of its inner functions

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.replay import replayed
from ..compat import arrived
from ..formats import Routing, Rows, TiedRows, TiedTiles
from ..ops import stages
from ..ops.library import Runner, runner
from ..ops.records import layout_of
from ..ops.stages import Factors, Gradient, Matrix, Storage
from ..weights.projection import Projection, Target, cast_matrix, write_gradient
from . import backward
from .backward import Grads, WeightPass
from .quantize import from_mx_tensor


class _Saved(NamedTuple):
    x_MC: TiedRows | None  # for the weight's gradient
    weight: Matrix
    routing: Routing


_SAVED = layout_of(_Saved, whole=(Storage,))


class _Call(NamedTuple):
    backend: str
    projection: Projection
    routing: Routing
    dtype: torch.dtype
    cast_MC: TiedRows | None
    keeps_cast: bool
    to_tokens: bool


def _values(x: Tensor | Rows) -> Tensor:
    return x.values if isinstance(x, Rows) else x


def _tied(run_on: Runner, x: Tensor | Rows | TiedRows) -> TiedRows:
    return x if isinstance(x, TiedRows) else stages.cast_rows(run_on, x)


@replayed
def _multiply(
    run_on: Runner,
    x_MC: TiedRows,
    w_ENC: TiedTiles,
    routing: Routing,
    dtype: torch.dtype,
    to_tokens: bool,
) -> Tensor:
    return (stages.down if to_tokens else stages.project)(run_on, x_MC, w_ENC, routing, dtype)


@replayed
def _operands(
    run_on: Runner, x: Any, weight: Matrix, routing: Routing, keeps_cast: bool, keeps_x: bool
) -> tuple[TiedRows, TiedTiles, tuple[list[Any], list[Any]]]:
    """Those of the forward GEMM, and what the backward pass needs."""
    x_MC, (w_ENC, weight) = _tied(run_on, x), cast_matrix(run_on, weight, keeps_cast)
    return x_MC, w_ENC, backward.packed(_Saved(x_MC if keeps_x else None, weight, routing), _SAVED)


@replayed
def _gradients(
    run_on: Runner,
    grad: Any,
    saved: tuple[Sequence[Any], Sequence[Any]],
    to_tokens: bool,
    x_dtype: torch.dtype | None,
    target: Target | None,
) -> tuple[TiedRows | None, Tensor | None, Gradient | None]:
    """The input's, if it has a dtype, and the weight's. With no `target`, also the cast `grad`."""
    x_MC, weight, routing = backward.unpacked(*saved, _SAVED)
    grad_MN, grad_MC = _tied(run_on, grad), None
    if x_dtype is not None:
        back = stages.rows_grad if to_tokens else stages.input_grad
        grad_MC = back(run_on, grad_MN, weight, routing, x_dtype)
    if target is None:
        return grad_MN, grad_MC, None
    from_tokens = routing.slot_R is not None and not to_tokens
    by_token, by_row = (x_MC, grad_MN) if from_tokens else (grad_MN, x_MC)
    panels = stages.panels(run_on, by_row, by_token, routing)
    factors = Factors(by_token, panels, routing, from_tokens)
    return None, grad_MC, write_gradient(run_on, factors, target)


def _input_pass(
    ctx: Any, grad: Tensor, needs: Sequence[bool], has_weights: bool
) -> tuple[Callable[[], Grads], WeightPass]:
    sink, to_tokens, saved = ctx.sink, ctx.to_tokens, (ctx.saved_tensors, ctx.constants)
    rows, x_dtype = from_mx_tensor(grad), ctx.x_dtype if needs[0] else None
    run_on = runner(ctx.backend, _values(rows))
    target = None if backward.is_split() else sink.target([has_weights])
    grad_MN, grad_MC, fresh = _gradients(run_on, rows, saved, to_tokens, x_dtype, target)

    def weight_pass(needs: Sequence[bool]) -> Grads:
        if grad_MN is None:
            return sink.for_autograd(fresh)
        late = _gradients(run_on, grad_MN, saved, to_tokens, None, sink.target(needs))
        return sink.for_autograd(late[2])

    return lambda: [grad_MC], weight_pass


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, weight: Tensor) -> Tensor:
        backend, projection, routing, dtype, cast_MC, keeps_cast, to_tokens = call
        rows = from_mx_tensor(arrived(x))
        run_on = runner(backend, _values(rows), routing.offs_E)
        given, matrix = rows if cast_MC is None else cast_MC, projection.matrix()
        x_MC, w_ENC, (tensors, ctx.constants) = _operands(
            run_on, given, matrix, routing, keeps_cast, weight.requires_grad
        )
        ctx.save_for_backward(*tensors)
        ctx.backend, ctx.sink, ctx.x_dtype = backend, projection.sink(), x.dtype
        ctx.to_tokens = to_tokens
        return _multiply(run_on, x_MC, w_ENC, routing, dtype, to_tokens)

    @staticmethod
    def backward(ctx: Any, grad_MN: Tensor) -> tuple[Tensor | None, ...]:
        return backward.run(ctx, grad_MN, 1, _input_pass)


def product(
    x_MC: Tensor,
    projection: Projection,
    routing: Routing,
    dtype: torch.dtype,
    backend: str,
    cast_MC: TiedRows | None = None,
    to_tokens: bool = False,
) -> Tensor:
    """Each group's rows times its weight. `cast_MC` is the cast of `x_MC`, if it has been made.

    If the routing has slots, it goes from tokens to rows, or with `to_tokens` back to their sums.
    """
    keeps_cast = projection.keeps_cast(torch.is_grad_enabled() and x_MC.requires_grad)
    call = _Call(backend, projection, routing, dtype, cast_MC, keeps_cast, to_tokens)
    return _Product.apply(call, x_MC, projection.parameters[0])
