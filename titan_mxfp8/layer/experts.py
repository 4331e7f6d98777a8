"""The expert layer: `routed_experts`, and every variant that the hosts need.

T tokens, V visitors (the tokens that this rank's experts serve), K experts per token,
R routed rows, E experts, D model width, H hidden width, P pre-activations of a row.
"""

from __future__ import annotations  # or each call would evaluate those of its inner functions

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from ..backends import select
from ..compat import apply, arrived, hidden_from_modes, may_be_recomputed, remembered, shard_of
from ..exchange.interface import Exchange, InFlight, Terms
from ..exchange.local import Local
from ..exchange.peers import Needs
from ..exchange.planning import plan
from ..formats import (
    BLOCK,
    INTERLEAVED,
    STRIPED,
    UNGATED,
    Activation,
    Gating,
    Routing,
    TiedRows,
    TiedTiles,
    as_striped,
)
from ..ops.library import Runner, runner
from ..ops.records import layout_of
from ..ops.stages import Factors, Matrix, Storage
from ..weights.projection import Policy, Projection, Sink
from . import backward, passes
from .backward import Grads, WeightPass
from .checks import check_experts, check_group, check_tensor
from .options import Options
from .overlap import HeadStart, Pending, expect, wait_late
from .passes import fp32

Work = Callable[[], object] | None  # something else to compute while tokens travel


class Weights(NamedTuple):
    """With no `up`, `gate` holds both. With no `gate`, the activation has none.

    The three matrices may be DTensors, whose shards are used and get their gradients.
    A dense FFN's have no axis E. A bias of both is laid out as one weight of both would be.
    """

    gate: Tensor | None  # [E, H, D], or [E, 2H, D]
    up: Tensor | None  # [E, H, D]
    down: Tensor  # [E, D, H]
    gate_up_bias: Tensor | None = None  # [E, P]
    down_bias: Tensor | None = None  # [E, D]
    interleaved: bool = False  # gate and up alternate row by row, and are not two halves
    flipped: bool = False  # each matrix is stored transposed; not with halves of gate and up

    @property
    def layout(self) -> str:
        return UNGATED if self.gate is None else INTERLEAVED if self.interleaved else STRIPED

    def projections(self, policy: Policy) -> tuple[Projection, Projection]:
        first, stacked = [w for w in (self.gate, self.up) if w is not None], self.down.ndim == 3
        parts = 2 if self.layout == STRIPED else 1
        return (
            Projection(first, Storage(parts, len(first) < parts, self.flipped, stacked), policy),
            Projection([self.down], Storage(flipped=self.flipped, stacked=stacked), policy),
        )

    def scratch_per_row(self) -> int:
        """A bound on the bytes that a row holds at once, which is in the backward pass."""
        D, H = shard_of(self.down).shape[-2:][:: -1 if self.flipped else 1]
        P = H if self.gate is None else 2 * H
        in_bf16 = max(P * (1 if self.gate_up_bias is None else 2) + H, D)
        return 2 * in_bf16 + (2 * P + H) * (BLOCK + 1) // BLOCK

    def bias_as_rows_lie(self) -> Tensor | None:
        bias_EP = self.gate_up_bias
        if bias_EP is None or self.layout != STRIPED:
            return bias_EP
        return as_striped(bias_EP)


class _Saved(NamedTuple):
    tokens_VD: TiedRows
    pre_RP: Tensor | None  # or the backward pass makes it again
    routing: Routing
    gating: Gating
    gate_up: Matrix
    down: Matrix
    down_bias: Tensor | None


_SAVED = layout_of(_Saved, whole=(Activation, Storage))


class _Call(NamedTuple):
    """What the backward pass needs beside its tensors."""

    backend: str
    exchange: Exchange
    head_start: HeadStart | None
    pending: Pending | None  # where to leave the inputs' gradients, if another node waits for them
    gate_up: Sink
    down: Sink


def _runner(backend: str, exchange: Exchange, x: Tensor) -> Runner:
    """Padded rows are too large for an op-level checkpoint to keep, so it is shown no op."""
    return select(x.device, backend) if exchange.is_padded else runner(backend, x)


def _needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors])  # noqa: C419


def _beside(transfer: InFlight[Any], work: Work) -> None:
    """A recomputation may stop in `work`, and a transfer's memory is safe only once it is over."""
    try:
        if work is not None:
            work()
    except BaseException:
        transfer()
        raise


def _pre_activations(run_on: Runner, saved: _Saved, cast: TiedTiles | None = None) -> Tensor:
    if saved.pre_RP is not None:
        return saved.pre_RP
    return passes.gate_up(run_on, saved.tokens_VD, cast or saved.gate_up, saved.routing)


def _hidden_cast(weight: Projection, run_on: Runner) -> TiedTiles:
    with torch.no_grad(), hidden_from_modes():
        return weight.cast(run_on, False)[0]


def _exchange(
    x_TD: Tensor,
    scores_TK: Tensor | None,
    ids_TK: Tensor | None,
    weights: Weights,
    options: Options,
    group: ProcessGroup | None,
    has_backward: bool,
) -> Exchange:
    if group is None or ids_TK is None:
        return Local(arrived(ids_TK))
    sizes = x_TD.shape[1], ids_TK.shape[1], shard_of(weights.down).shape[0]
    needs = _needs_grad(x_TD), _needs_grad(scores_TK), has_backward
    terms = Terms(*sizes, options.dispatch == "mxfp8", *needs)
    by_peers = options.exchange == "peer_memory"
    peers = Needs(options.most_tokens, weights.scratch_per_row()) if by_peers else None
    return plan(arrived(ids_TK), terms, group, options.backend, peers)


def _start(
    x_TD: Tensor,
    scores_TK: Tensor | None,
    ids_TK: Tensor | None,
    weights: Weights,
    options: Options,
    group: ProcessGroup | None,
    meanwhile: Work,
) -> Callable[[Work], Tensor]:
    backend, dtype, E = options.backend, x_TD.dtype, shard_of(weights.down).shape[0]
    gate_up, down = weights.projections(options.policy)
    bias_EP, down_bias_ED = weights.bias_as_rows_lie(), weights.down_bias
    parameters = *gate_up.parameters, weights.down, bias_EP, down_bias_ED
    has_backward = _needs_grad(x_TD, scores_TK, *parameters)
    keeps_gate_up, keeps_down = gate_up.keeps_cast(_needs_grad(x_TD)), down.keeps_cast(has_backward)

    exchange = _exchange(x_TD, scores_TK, ids_TK, weights, options, group, has_backward)
    head_start, is_recomputed, pending, inputs = None, False, None, (x_TD, scores_TK)
    travels = not isinstance(exchange, Local)
    if travels and has_backward and may_be_recomputed():
        head_start, is_recomputed = remembered(HeadStart)
    if travels and meanwhile is not None and _needs_grad(x_TD) and not exchange.is_padded:
        pending, inputs = wait_late(*inputs)  # the network outlasts the weights' gradients

    rows_TD, w_gate_up = arrived(x_TD), None
    run_on = _runner(backend, exchange, rows_TD)
    with torch.no_grad():
        if exchange.is_padded:  # no layer could keep so many rows, so each pass makes its own
            saved_gate_up = gate_up.matrix()
        else:
            w_gate_up, saved_gate_up = gate_up.cast(run_on, keeps_gate_up)
        w_down, saved_down = down.cast(run_on, True) if keeps_down else (None, down.matrix())
        arrive = exchange.dispatch(rows_TD, fp32(scores_TK))
    _beside(arrive, meanwhile)
    # Op-level checkpointing expects the same ops in a recomputation, so it is not shown these.
    if head_start is not None and is_recomputed:
        with torch.no_grad(), hidden_from_modes():
            head_start.run(select(rows_TD.device, backend), saved_down)
    early = _hidden_cast(gate_up, run_on) if exchange.is_padded and not is_recomputed else None
    received_VD, scores_VK, ids_VK, R = arrive()
    with torch.no_grad():
        R, score_before = options.num_rows if R is None else R, options.score_before_experts
        tokens_VD, routing, pre_RP = passes.receive(run_on, received_VD, ids_VK, E, R, w_gate_up)
        gating = Gating(scores_VK, score_before, options.activation, weights.layout, fp32(bias_EP))
        bias_ED = fp32(down_bias_ED)
    if head_start is not None and not is_recomputed:
        head_start.keep(routing)

    saved = _Saved(tokens_VD, pre_RP, routing, gating, saved_gate_up, saved_down, bias_ED)
    call = _Call(backend, exchange, head_start, pending, gate_up.sink(), down.sink())

    def node(result: Callable[[], Tensor]) -> Tensor:
        if not has_backward:  # decoding is all host time
            return result()
        return apply(_Experts, (call, saved, result), *inputs, *parameters)

    differentiable = backward.saving_early(node, rows_TD)

    def finish(meanwhile: Work) -> Tensor:
        with torch.no_grad():
            rows, weight = (routing, gating), w_down or saved_down
            cast = early or (_hidden_cast(gate_up, run_on) if exchange.is_padded else None)
            hidden_RH = passes.activate(run_on, _pre_activations(run_on, saved, cast), *rows)
            replies = partial(passes.down, run_on, hidden_RH, *rows, weight, bias_ED)
            result = exchange.combine(replies, dtype)
            del hidden_RH, replies, cast
        _beside(result, meanwhile)
        return differentiable(result)

    return finish


def _input_pass(
    ctx: Any, grad_TD: Tensor, needs: Sequence[bool], has_weights: bool
) -> tuple[Callable[[], Grads], WeightPass]:
    backend, exchange, head_start, pending, gate_up_sink, down_sink = ctx.call
    wants_x, wants_scores = needs
    # It travels while a checkpoint recomputes.
    arrive = expect(head_start, exchange.dispatch_grad(grad_TD))
    tokens_VD, _, routing, gating, gate_up, down, bias_ED = saved = backward.saved(ctx, _SAVED)
    run_on = _runner(backend, exchange, grad_TD)
    pre_RP, partners_VD = _pre_activations(run_on, saved), tokens_VD if has_weights else None

    received_VD, started = arrive()
    grad_VD, grads, bias_grad_ED = passes.through_down(
        run_on, received_VD, started, pre_RP, routing, gating, down, bias_ED, partners_VD
    )
    del arrive, received_VD, started, pre_RP  # rows that were only relayed, or made again
    pre_grad_RP, pre_panels, hidden_panels, grad_VK, bias_grad_EP = grads

    x_grads = partial(passes.through_gate_up, run_on, pre_grad_RP, gate_up, routing)
    # The replies travel while the weights' gradients are made.
    replies = exchange.combine_grads(
        x_grads if wants_x else None, grad_VK if wants_scores else None, grad_TD.dtype
    )

    def weight_pass(needs: Sequence[bool]) -> Grads:
        assert pre_panels is not None and hidden_panels is not None
        gate_up_factors = Factors(tokens_VD, pre_panels, routing, True)
        down_factors = Factors(grad_VD, hidden_panels, routing, False)
        return [
            *gate_up_sink.gradients(run_on, gate_up_factors, needs[:-3]),
            *down_sink.gradients(run_on, down_factors, needs[-3:-2]),
            bias_grad_EP,
            bias_grad_ED,
        ]

    if pending is None:
        return lambda: list(replies()), weight_pass
    pending.append(replies)
    return lambda: [None, None], weight_pass


class _Experts(torch.autograd.Function):
    """Saves the layer's tensors, and makes all its gradients."""

    @staticmethod
    def forward(ctx: Any, given: tuple[_Call, _Saved, Callable[[], Tensor]], *_: Any) -> Tensor:
        ctx.call, saved, result = given
        backward.save(ctx, saved, _SAVED)
        return result()

    @staticmethod
    def backward(ctx: Any, grad_TD: Tensor) -> tuple[Tensor | None, ...]:
        return backward.run(ctx, grad_TD, 2, _input_pass)


def start_experts(
    x: Tensor,
    scores: Tensor | None,
    ids: Tensor | None,
    weights: Weights,
    options: Options,
    meanwhile: Work = None,
) -> Callable[[Work], Tensor]:
    """The first half of a layer on one rank, which saves all that is saved. Returns the second."""
    check_experts(x, scores, ids, weights, options.activation, ranks=1)
    return _start(x, scores, ids, weights, options, None, meanwhile)


@torch.compiler.disable  # the shapes depend on the data, and a graph has nothing to fuse here
def _across_ranks(*arguments: Any, during_reply: Work) -> Tensor:
    return _start(*arguments)(during_reply)


def apply_experts(
    x: Tensor,
    scores: Tensor | None,
    ids: Tensor | None,
    weights: Weights,
    options: Options,
    group: ProcessGroup | None = None,
    during_dispatch: Work = None,
    during_reply: Work = None,
) -> Tensor:
    """`routed_experts` with every variant. With no scores and ids, it is a dense FFN."""
    if group is None or check_group(group) == 1:
        return start_experts(x, scores, ids, weights, options, during_dispatch)(during_reply)
    check_experts(x, scores, ids, weights, options.activation, group.size())
    arguments = x, scores, ids, weights, options, group, during_dispatch
    return _across_ranks(*arguments, during_reply=during_reply)


def routed_experts(
    x: Tensor,
    scores: Tensor,
    expert_ids: Tensor,
    w_gate: Tensor | None,
    w_up: Tensor,
    w_down: Tensor,
    *,
    activation: str | Activation = "silu",
    score_before_experts: bool = False,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Send each token to its experts and sum the scored results, all GEMMs in MXFP8.

    `x` is [T, D]; `scores` and `expert_ids` are [T, K]; `w_gate` and `w_up` are [E, H, D];
    `w_down` is [E, D, H]. Returns [T, D] in `x`'s dtype.

    `activation` is "silu", "gelu", "gelu_tanh", "relu2" or an `Activation`. It acts on the gate,
    or with `w_gate=None` on the up projection.

    With a `group`, rank r passes experts r * E to (r + 1) * E - 1, and the ids are global.
    Every rank must call this, with any T, and run the backward pass for the same inputs.
    """
    for name, tensor in (("scores", scores), ("expert_ids", expert_ids), ("w_up", w_up)):
        if tensor is None:  # which would choose another variant of `apply_experts`
            raise TypeError(f"{name} must be a tensor, but it is None")
    for name, weight in (("w_gate", w_gate), ("w_up", w_up), ("w_down", w_down)):
        if isinstance(weight, DTensor):  # only a host knows that its shard is whole experts
            check_tensor(name, weight, None)
    activation = activation if isinstance(activation, Activation) else Activation(activation)
    options = Options(activation, score_before_experts)
    return apply_experts(x, scores, expert_ids, Weights(w_gate, w_up, w_down), options, group)
