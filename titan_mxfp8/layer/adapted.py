"""Frozen experts with adapters, as one autograd node around the fused activation.

T tokens, K experts per token, R routed rows, E experts, D model width, H hidden width,
P pre-activations of a row, r the rank of an adapter.
"""

from __future__ import annotations  # or each call would evaluate those of its inner functions

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.replay import replayed
from ..compat import apply, arrived
from ..formats import STRIPED, Activation, Gating, Routing
from ..ops import stages
from ..ops.adapters import sum_rows
from ..ops.library import Runner, runner
from ..ops.records import layout_of
from ..ops.stages import Matrix, Storage
from ..weights.projection import Projection
from . import backward
from .adapter import Adapter, as_halves
from .checks import check_experts
from .experts import Weights
from .options import Options
from .passes import fp32
from .unfused import with_output_bias

_BF16 = torch.bfloat16


class _Given(NamedTuple):
    scores_TK: Tensor
    bias_EP: Tensor | None
    gate_up: Matrix
    down: Matrix
    gate_up_adapter: Adapter
    down_adapter: Adapter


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


@replayed
def _gate_up(
    run_on: Runner,
    x_TD: Tensor,
    ids_TK: Tensor,
    num_rows: int | None,
    given: _Given,
    form: tuple[bool, Activation, str],
) -> tuple[list[Any], tuple[Any, ...]]:
    """All that is saved, packed. `form` is the rest of a `Gating`."""
    scores_TK, bias_EP, gate_up, down, on_gate_up, on_down = given
    gating = Gating(fp32(scores_TK), form[0], form[1], form[2], fp32(bias_EP))
    w_EPD = stages.cast_weight(run_on, gate_up, False).forward
    slots = stages.route(run_on, ids_TK, w_EPD.values.shape[0], num_rows)
    pre_RP = stages.project(run_on, stages.cast_rows(run_on, x_TD), w_EPD, slots, _BF16)
    del w_EPD
    inner_Rr = None
    if on_gate_up.first is not None:
        on_gate_up = on_gate_up.packed(gating.layout == STRIPED)
        inner_Rr = on_gate_up.inner(run_on, x_TD, slots)
        pre_RP = on_gate_up.outer(run_on, inner_Rr, pre_RP, Routing(slots.offs_E))
    on_down = on_down if on_down.first is None else on_down.packed()
    saved = _Saved(x_TD, inner_Rr, pre_RP, slots, gating, gate_up, down, on_gate_up, on_down)
    return backward.packed(saved, _SAVED)


@replayed
def _down(run_on: Runner, tensors: Sequence[Any], constants: Sequence[Any]) -> Tensor:
    x_TD, _, pre_RP, slots, gating, _, down, _, on_down = backward.unpacked(
        tensors, constants, _SAVED
    )
    hidden_RH, rows = stages.activate(run_on, pre_RP, slots, gating), Routing(slots.offs_E)
    w_EDH = stages.cast_weight(run_on, down, False).forward
    out_RD = stages.down(run_on, hidden_RH, w_EDH, rows, _BF16)
    del w_EDH
    if on_down.first is not None:
        out_RD = on_down.outer(run_on, on_down.inner(run_on, hidden_RH, rows), out_RD, rows)
    return sum_rows(run_on, out_RD, slots, x_TD.dtype)


@replayed
def _gradients(
    run_on: Runner, grad_TD: Tensor, tensors: Sequence[Any], constants: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    saved = backward.unpacked(tensors, constants, _SAVED)
    x_TD, inner_Rr, pre_RP, slots, gating, gate_up, down, on_gate_up, on_down = saved
    rows = Routing(slots.offs_E)
    gate_up_grads: backward.Grads = [None] * 2
    down_grads: backward.Grads = [None] * 2

    grad_RH = stages.rows_grad(run_on, stages.cast_rows(run_on, grad_TD), down, slots, _BF16)
    if on_down.first is not None:
        hidden_RH = stages.activate(run_on, pre_RP, slots, gating)  # they were not saved
        inner = on_down.inner(run_on, hidden_RH, rows)
        grad_RH, *down_grads = on_down.backward(
            run_on, hidden_RH, inner, grad_TD, grad_RH, (rows, slots)
        )
        del hidden_RH
    grads = stages.activation_grads(run_on, grad_RH, pre_RP, slots, gating, None, None)
    del grad_RH
    grad_RD = stages.input_grad(run_on, grads.pre_RP, gate_up, rows, _BF16)
    if on_gate_up.first is not None:
        given = x_TD, inner_Rr, grads.pre_RP, grad_RD, (slots, rows)
        grad_RD, first, second = on_gate_up.backward(run_on, *given)
        gate_up_grads = [first, as_halves(second) if gating.layout == STRIPED else second]
    x_grad_TD = sum_rows(run_on, grad_RD, slots, x_TD.dtype)
    return x_grad_TD, grads.scores_TK, grads.bias_EP, *gate_up_grads, *down_grads


class _AdaptedExperts(torch.autograd.Function):
    """Takes the input, the scores, the bias of gate and up, and the four factors."""

    @staticmethod
    def forward(ctx: Any, given: tuple[Any, ...], *_: Any) -> Tensor:
        ctx.backend, tensors, ctx.constants, result = given
        ctx.save_for_backward(*tensors)
        return result()

    @staticmethod
    def backward(ctx: Any, grad_TD: Tensor) -> tuple[Tensor | None, ...]:
        backward.refuse_second_order()
        run_on = runner(ctx.backend, grad_TD := arrived(grad_TD))
        return None, *_gradients(run_on, grad_TD, ctx.saved_tensors, ctx.constants)


def _checked(adapter: Adapter | None, projection: Projection) -> Adapter:
    if adapter is None:
        return _NONE
    adapter.check(projection.parameters[0], projection.storage.flipped)
    return adapter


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
    adapters = _checked(gate_up_adapter, gate_up), _checked(down_adapter, down)
    factors, tokens_TD = (*adapters[0][:2], *adapters[1][:2]), arrived(x_TD)
    run_on, bias_EP = runner(options.backend, tokens_TD, *factors), weights.bias_as_rows_lie()
    given = _Given(arrived(scores_TK), bias_EP, gate_up.matrix(), down.matrix(), *adapters)
    form = options.score_before_experts, options.activation, weights.layout
    with torch.no_grad():
        saved = _gate_up(run_on, tokens_TD, arrived(ids_TK), options.num_rows, given, form)

    def node(result: Callable[[], Tensor]) -> Tensor:
        call = options.backend, *saved, result
        return apply(_AdaptedExperts, call, x_TD, scores_TK, bias_EP, *factors)

    out_TD = backward.saving_early(node, tokens_TD)(lambda: _down(run_on, *saved))
    return with_output_bias(out_TD, scores_TK, ids_TK, weights, options)
