"""One projection with its gradients: what `linear`, `grouped_mm` and unfused experts share.

M rows, C inputs, N outputs.
"""

from __future__ import annotations  # or each call would evaluate those of its inner functions

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.interface import Backend
from ..backends.replay import replayed
from ..compat import apply, arrived
from ..formats import Routing, Rows, TiedRows
from ..ops import stages
from ..ops.library import Runner, operator, runner
from ..ops.records import layout_of
from ..ops.stages import Factors, Gradient, Matrix, Storage
from ..weights.projection import Projection, Sink, Target, cast_matrix, write_gradient
from . import backward
from .backward import Grads, WeightPass
from .quantize import from_mx_tensor


class _Saved(NamedTuple):
    x_MC: TiedRows | None  # for the weight's gradient
    weight: Matrix
    routing: Routing


_SAVED = layout_of(_Saved, whole=(Storage,))


def _values(x: Tensor | Rows) -> Tensor:
    return x.values if isinstance(x, Rows) else x


def _mT(x: Tensor) -> Tensor:
    return x.mT


@replayed
def tied(run_on: Runner, x: Tensor | Rows | TiedRows) -> TiedRows:
    return x if isinstance(x, TiedRows) else stages.cast_rows(run_on, x)


@replayed
def _forward(
    run_on: Runner,
    x: Tensor | Rows | TiedRows,
    weight: Matrix,
    routing: Routing,
    dtype: torch.dtype,
    to_tokens: bool,
    transposed: bool,
    keeps_cast: bool,
    keeps_x: bool,
) -> tuple[Tensor, list[Any], tuple[Any, ...]]:
    """The result, and what `_backward` needs."""
    if transposed:
        weight = Matrix(weight.first.mT, None, None, weight.storage)  # type: ignore[union-attr]
    x_MC, (w_ENC, weight) = tied(run_on, x), cast_matrix(run_on, weight, keeps_cast)
    out = (stages.down if to_tokens else stages.project)(run_on, x_MC, w_ENC, routing, dtype)
    return out, *backward.packed(_Saved(x_MC if keeps_x else None, weight, routing), _SAVED)


@replayed
def _backward(
    run_on: Runner,
    grad: Tensor | Rows | TiedRows,
    tensors: Sequence[Any],
    constants: Sequence[Any],
    to_tokens: bool,
    x_dtype: torch.dtype | None,
    target: Target | None,
) -> tuple[Tensor | None, Gradient | None, tuple[Any, Any, Any, bool] | None]:
    """The gradients of x and the weight. With no `target`, the arguments for a later call."""
    x_MC, weight, routing = backward.unpacked(tensors, constants, _SAVED)
    grad_MN, grad_MC = tied(run_on, grad), None
    if x_dtype is not None:
        back = stages.rows_grad if to_tokens else stages.input_grad
        grad_MC = back(run_on, grad_MN, weight, routing, x_dtype)
    if x_MC is None:
        return grad_MC, None, None
    if target is None:
        rest = _Saved(x_MC, Matrix(None, None, None, weight.storage), routing)
        return grad_MC, None, (grad_MN, *backward.packed(rest, _SAVED), to_tokens)
    from_tokens = routing.slot_R is not None and not to_tokens
    by_token, by_row = (x_MC, grad_MN) if from_tokens else (grad_MN, x_MC)
    panels = stages.panels(run_on, by_row, by_token, routing)
    factors = Factors(by_token, panels, routing, from_tokens)
    return grad_MC, write_gradient(run_on, factors, target), None


class _Both(NamedTuple):
    x_MC: Tensor
    weight: Tensor


@operator
def product_grads(
    backend: Backend,
    grad_MN: Tensor,
    saved: _Saved,
    to_tokens: bool,
    x_dtype: torch.dtype,
    dtype: torch.dtype,
) -> _Both:
    """`_backward` as one op, for compiled graphs: each op costs more than its launches."""
    target, packed = Target(saved.weight.storage, dtype, None), backward.packed(saved, _SAVED)
    grads: Any = _backward(backend, grad_MN, *packed, to_tokens, x_dtype, target)
    return _Both(grads[0], grads[1].first)


def _input_pass(
    ctx: Any, grad: Tensor, needs: Sequence[bool], has_weights: bool
) -> tuple[Callable[[], Grads], WeightPass]:
    backend, sink, x_dtype, constants, to_tokens = ctx.call
    rows, saved = from_mx_tensor(grad), (ctx.saved_tensors, constants, to_tokens)
    run_on = runner(backend, _values(rows))
    if torch.compiler.is_compiling() and needs[0] and has_weights and isinstance(rows, Tensor):
        record = backward.unpacked(*saved[:2], _SAVED)
        both = product_grads(run_on, rows, record, to_tokens, x_dtype, sink.dtype)
        return lambda: [both.x_MC], lambda _: sink.for_autograd([both.weight])
    target = None if backward.is_split() else sink.target([has_weights])
    grad_MC, fresh, later = _backward(run_on, rows, *saved, x_dtype if needs[0] else None, target)

    def weight_pass(needs: Sequence[bool]) -> Grads:
        if later is None:
            return sink.for_autograd(fresh)
        return sink.for_autograd(_backward(run_on, *later, None, sink.target(needs))[1])

    return lambda: [grad_MC], weight_pass


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], x: Tensor, weight: Tensor) -> Tensor:
        projection, routing, dtype, backend, cast_MC, to_tokens, transposed, keeps_cast = call
        rows, matrix = from_mx_tensor(arrived(x)), projection.matrix()
        run_on = runner(backend, _values(rows), routing.offs_E)
        rows, keeps_x = rows if cast_MC is None else cast_MC, weight.requires_grad
        out, tensors, constants = _forward(
            run_on, rows, matrix, routing, dtype, to_tokens, transposed, keeps_cast, keeps_x
        )
        ctx.save_for_backward(*tensors)
        sink = Sink(matrix.storage, weight.dtype, (), [_mT]) if transposed else projection.sink()
        ctx.call = backend, sink, x.dtype, constants, to_tokens
        return out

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
    transposed: bool = False,
) -> Tensor:
    """Each group's rows times its weight. `cast_MC` is the cast of `x_MC`, if it has been made.

    If the routing has slots, it goes from tokens to rows, or with `to_tokens` back to their sums.
    With `transposed` the weight is its parameter's `mT`, which so needs no node of autograd.
    """
    keeps_cast = projection.keeps_cast(torch.is_grad_enabled() and x_MC.requires_grad)
    call = projection, routing, dtype, backend, cast_MC, to_tokens, transposed, keeps_cast
    return apply(_Product, call, x_MC, projection.parameters[0])
