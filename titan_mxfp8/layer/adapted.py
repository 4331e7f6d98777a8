"""Frozen experts with adapters, as one autograd node around the fused activation.

T tokens, K experts per token, R routed rows, E experts, D model width, H hidden width,
P pre-activations of a row, r the rank of an adapter.
"""

from __future__ import annotations  # or each call would evaluate those of its inner functions

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.replay import replayed
from ..compat import apply, arrived
from ..formats import STRIPED, Activation, Gating, HiddenGrads, Routing, TiedRows
from ..ops import stages
from ..ops.adapters import activation_grads, sum_rows
from ..ops.library import Runner, runner
from ..ops.records import layout_of
from ..ops.stages import Matrix, Storage
from ..weights.projection import Projection
from . import backward
from .adapter import Adapter
from .checks import check_experts
from .experts import Weights
from .options import Options
from .passes import fp32
from .unfused import with_output_bias

_BF16 = torch.bfloat16


class _Saved(NamedTuple):
    x_TD: Tensor
    inner_Rr: Tensor | None  # of gate and up
    pre_RP: Tensor
    slots: Routing
    gating: Gating
    gate_up: Matrix
    down: Matrix
    gate_up_adapter: Adapter
    down_adapter: Adapter


_SAVED = layout_of(_Saved, whole=(Activation, Storage))
_NONE: Any = Adapter(None, None)  # type: ignore[arg-type]


# The frozen matrices' share of each pass. The adapters come between these.


@replayed
def _gate_up(
    run_on: Runner, x_TD: Tensor, ids_TK: Tensor, weight: Matrix, num_rows: int | None
) -> tuple[Tensor, Routing]:
    w_EPD = stages.cast_weight(run_on, weight, False).forward
    slots = stages.route(run_on, ids_TK, w_EPD.values.shape[0], num_rows)
    return stages.project(run_on, stages.cast_rows(run_on, x_TD), w_EPD, slots, _BF16), slots


@replayed
def _down(
    run_on: Runner, pre_RP: Tensor, slots: Routing, gating: Gating, weight: Matrix
) -> tuple[Tensor, TiedRows]:
    """By row, and the hidden rows."""
    hidden_RH = stages.activate(run_on, pre_RP, slots, gating)
    w_EDH = stages.cast_weight(run_on, weight, False).forward
    return stages.down(run_on, hidden_RH, w_EDH, Routing(slots.offs_E), _BF16), hidden_RH


@replayed
def _back_through_down(
    run_on: Runner, grad_TD: Tensor, pre_RP: Tensor, slots: Routing, gating: Gating, weight: Matrix
) -> tuple[Tensor, TiedRows]:
    """And the hidden rows again, which were not saved."""
    grad_RH = stages.rows_grad(run_on, stages.cast_rows(run_on, grad_TD), weight, slots, _BF16)
    return grad_RH, stages.activate(run_on, pre_RP, slots, gating)


@replayed
def _back_through_gate_up(
    run_on: Runner, grad_RH: Tensor, pre_RP: Tensor, slots: Routing, gating: Gating, weight: Matrix
) -> tuple[Tensor, HiddenGrads]:
    """By row, and the activation's gradients."""
    grads = activation_grads(run_on, grad_RH, pre_RP, slots, gating)
    return stages.input_grad(run_on, grads.pre_RP, weight, Routing(slots.offs_E), _BF16), grads


class _AdaptedExperts(torch.autograd.Function):
    """Takes the input, the scores, the bias of gate and up, and the four factors."""

    @staticmethod
    def forward(ctx: Any, given: tuple[str, _Saved, Callable[[], Tensor]], *_: Any) -> Tensor:
        ctx.backend, saved, result = given
        backward.save(ctx, saved, _SAVED)
        return result()

    @staticmethod
    def backward(ctx: Any, grad_TD: Tensor) -> tuple[Tensor | None, ...]:
        backward.refuse_second_order()
        saved = backward.saved(ctx, _SAVED)
        x_TD, inner_Rr, pre_RP, slots, gating, gate_up, down, on_gate_up, on_down = saved
        grad_TD, rows = arrived(grad_TD), Routing(slots.offs_E)
        run_on, gate_up_grads, down_grads = runner(ctx.backend, grad_TD), [None] * 2, [None] * 2

        grad_RH, hidden_RH = _back_through_down(run_on, grad_TD, pre_RP, slots, gating, down)
        if on_down.first is not None:
            inner = on_down.inner(run_on, hidden_RH, rows)
            grad_RH, *down_grads = on_down.backward(
                run_on, hidden_RH, inner, grad_TD, grad_RH, (rows, slots)
            )
        grad_RD, grads = _back_through_gate_up(run_on, grad_RH, pre_RP, slots, gating, gate_up)
        del hidden_RH, grad_RH
        if on_gate_up.first is not None:
            given = x_TD, inner_Rr, grads.pre_RP, grad_RD, (slots, rows)
            grad_RD, *gate_up_grads = on_gate_up.backward(run_on, *given)
        x_grad_TD = sum_rows(run_on, grad_RD, slots, x_TD.dtype)
        return None, x_grad_TD, grads.scores_TK, grads.bias_EP, *gate_up_grads, *down_grads


def _packed(adapter: Adapter | None, projection: Projection, striped: bool) -> Adapter:
    if adapter is None:
        return _NONE
    adapter.check(projection.parameters[0], projection.storage.flipped)
    return adapter.packed(striped)


def are_frozen(weights: Weights) -> bool:
    return not any([w is not None and w.requires_grad for w in weights[:3]])  # noqa: C419


def adapted_experts(
    x_TD: Tensor,
    scores_TK: Tensor,
    ids_TK: Tensor,
    weights: Weights,
    options: Options,
    gate_up_adapter: Adapter | None,
    down_adapter: Adapter | None,
) -> Tensor:
    """`apply_experts` on one rank, for matrices that `are_frozen`, with gate and up in one."""
    check_experts(x_TD, scores_TK, ids_TK, weights, options.activation, ranks=1)
    gate_up, down = weights.projections(options.policy)
    on_gate_up = _packed(gate_up_adapter, gate_up, weights.layout == STRIPED)
    on_down, bias_EP = _packed(down_adapter, down, False), weights.bias_as_rows_lie()
    factors, tokens_TD = (*on_gate_up[:2], *on_down[:2]), arrived(x_TD)
    matrices = gate_up.matrix(), down.matrix()
    run_on = runner(options.backend, tokens_TD, *factors)

    with torch.no_grad():
        pre_RP, slots = _gate_up(run_on, tokens_TD, arrived(ids_TK), matrices[0], options.num_rows)
        rows, inner_Rr = Routing(slots.offs_E), None
        if gate_up_adapter is not None:
            inner_Rr = on_gate_up.inner(run_on, tokens_TD, slots)
            pre_RP = on_gate_up.outer(run_on, inner_Rr, pre_RP, rows)
        scores, bias = fp32(scores_TK), fp32(bias_EP)
    score_before = options.score_before_experts
    gating = Gating(scores, score_before, options.activation, weights.layout, bias)

    def finish() -> Tensor:
        out_RD, hidden_RH = _down(run_on, pre_RP, slots, gating, matrices[1])
        if down_adapter is not None:
            out_RD = on_down.outer(run_on, on_down.inner(run_on, hidden_RH, rows), out_RD, rows)
        return sum_rows(run_on, out_RD, slots, x_TD.dtype)

    saved = _Saved(tokens_TD, inner_Rr, pre_RP, slots, gating, *matrices, on_gate_up, on_down)

    def node(result: Callable[[], Tensor]) -> Tensor:
        given = options.backend, saved, result
        return apply(_AdaptedExperts, given, x_TD, scores_TK, bias_EP, *factors)

    out_TD = backward.saving_early(node, tokens_TD)(finish)
    return with_output_bias(out_TD, scores_TK, ids_TK, weights, options)
