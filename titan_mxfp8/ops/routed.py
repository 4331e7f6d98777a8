"""`routed_experts`. T tokens, K experts per token, E experts, D model width, H hidden width."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from ..parallel import dispatch
from ..parallel.all_to_all import check_group
from ..parallel.dispatch import Pending
from . import experts
from .checks import check_counts, check_devices, check_shape, check_tensor, check_top_k, check_width
from .experts import Options, Weights


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        options: Options,
        ids_TK: Tensor | None,
        x_TD: Tensor,
        scores_TK: Tensor | None,
        *weights: Any,
    ) -> Tensor:
        out_TD, saved = experts.forward(
            x_TD, scores_TK, ids_TK, Weights(*weights), options, x_TD.dtype
        )
        ctx.save_for_backward(scores_TK, ids_TK, *weights, *saved)
        ctx.options, ctx.dtype = options, x_TD.dtype
        return out_TD

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_TD: Tensor) -> tuple[Tensor | None, ...]:
        scores_TK, ids_TK, *rest = ctx.saved_tensors
        count = len(Weights._fields)
        grads = experts.backward(
            grad_TD,
            rest[count:],
            scores_TK,
            ids_TK,
            Weights(*rest[:count]),
            ctx.options,
            x_dtype=ctx.dtype if ctx.needs_input_grad[2] else None,
            needs=ctx.needs_input_grad[4:],
        )
        return None, None, *grads


def _check(x: Tensor, scores: Tensor | None, ids: Tensor | None, weights: Weights) -> None:
    check_tensor("x", x, "TD")
    check_tensor("w_gate", weights.gate, "EHD")
    check_tensor("w_down", weights.down, "EDH")
    (T, D), E, H = x.shape, weights.down.shape[0], weights.down.shape[2]
    check_width("the model width", D)
    check_width("the experts' hidden size", H)
    check_shape("w_down", weights.down, (E, D, H), "x")
    check_shape("w_gate", weights.gate, (E, 2 * H if weights.up is None else H, D), "w_down")
    if weights.up is not None:
        check_tensor("w_up", weights.up, "EHD")
        check_shape("w_up", weights.up, (E, H, D), "w_down")
    if ids is not None and scores is not None:
        check_tensor("scores", scores, "TK")
        check_tensor("expert_ids", ids, "TK", (torch.int64, torch.int32))
        check_top_k(ids.shape[1])
        check_shape("expert_ids", ids, (T, ids.shape[1]), "x")
        check_shape("scores", scores, (T, ids.shape[1]), "expert_ids")
    check_counts(E, T if ids is None else ids.numel())
    check_devices(
        x=x,
        scores=scores,
        expert_ids=ids,
        w_gate=weights.gate,
        w_up=weights.up,
        w_down=weights.down,
    )


def start_experts(
    x: Tensor,
    scores: Tensor | None,
    ids: Tensor | None,
    weights: Weights,
    options: Options,
    group: ProcessGroup | None = None,
) -> Pending:
    """`apply_experts`, which returns while the other ranks' replies are in flight."""
    _check(x, scores, ids, weights)
    options = options.for_grad_mode()
    if group is not None:
        check_group(group)
        if group.size() > 1 and scores is not None and ids is not None:
            check_counts(weights.down.shape[0] * group.size(), ids.numel())
            return dispatch.start(x, scores, ids, weights, options, group)
    return Pending(_Experts.apply(options, ids, x, scores, *weights))


def apply_experts(
    x: Tensor,
    scores: Tensor | None,
    ids: Tensor | None,
    weights: Weights,
    options: Options,
    group: ProcessGroup | None = None,
) -> Tensor:
    """`routed_experts` with every variant that the hosts need. No scores and ids: a dense FFN."""
    return start_experts(x, scores, ids, weights, options, group).wait()


def routed_experts(
    x: Tensor,
    scores: Tensor,
    expert_ids: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    score_before_experts: bool = False,
    group: ProcessGroup | None = None,
) -> Tensor:
    """Send each token to its SwiGLU experts and sum the scored results, all GEMMs in MXFP8.

    `x` is [T, D]; `scores` and `expert_ids` are [T, K]; `w_gate` and `w_up` are [E, H, D];
    `w_down` is [E, D, H]. Returns [T, D] in `x`'s dtype.

    With a `group`, rank r passes experts r * E to (r + 1) * E - 1, and the ids are global.
    Every rank must call this, with any T, and run the backward pass for the same inputs.
    """
    for name, tensor in (("scores", scores), ("expert_ids", expert_ids), ("w_up", w_up)):
        if tensor is None:  # which would choose another variant of `apply_experts`
            raise TypeError(f"{name} must be a tensor, but it is None")
    options = Options(score_before_experts=score_before_experts)
    return apply_experts(x, scores, expert_ids, Weights(w_gate, w_up, w_down), options, group)
