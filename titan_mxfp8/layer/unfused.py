"""The expert layer with PyTorch between its GEMMs, for any gating function and any weights.

T tokens, K experts per token, R routed rows, E experts, D model width, H hidden width,
P pre-activations of a row.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..ops import stages
from ..ops.library import runner
from ..ops.stages import Storage
from ..weights.projection import Projection
from .adapter import Adapter, change
from .checks import check_experts
from .experts import Weights
from .options import Options
from .product import product


def unfused_experts(
    x_TD: Tensor,
    scores_TK: Tensor,
    ids_TK: Tensor,
    weights: Weights,
    options: Options,
    activate: Callable[[Tensor], Tensor],
    gate_up_adapter: Adapter | None = None,
    down_adapter: Adapter | None = None,
) -> Tensor:
    """`apply_experts` on one rank, with gate and up in one weight of any layout.

    `activate` takes [R, P], in that layout, to [R, H]. It replaces `options.activation`.
    """
    check_experts(x_TD, scores_TK, ids_TK, weights, options.activation, ranks=1)
    backend, bf16 = options.backend, torch.bfloat16
    slots = stages.route(runner(backend, ids_TK), ids_TK, weights.down.shape[0], options.num_rows)
    slot_R = slots.slot_R
    (gate_up,) = [w for w in (weights.gate, weights.up) if w is not None]
    assert slot_R is not None

    def adapted(x: Tensor, weight: Tensor, adapter: Adapter | None, to_tokens: bool) -> Tensor:
        if adapter is not None:
            adapter.check(weight, weights.flipped)
        projection = Projection([weight], Storage(flipped=weights.flipped), options.policy)
        dtype = x_TD.dtype if to_tokens else bf16
        out = product(x, projection, slots, dtype, backend, None, to_tokens)
        return (
            out if adapter is None else out + change(x, adapter, slots, dtype, backend, to_tokens)
        )

    scores_R1 = scores_TK.flatten().index_select(0, slot_R)[:, None]
    pre_RP = adapted(x_TD, gate_up, gate_up_adapter, to_tokens=False)
    if options.score_before_experts:
        pre_RP = pre_RP * scores_R1
    if weights.gate_up_bias is not None:
        pre_RP = pre_RP + weights.gate_up_bias.float()[ids_TK.flatten()[slot_R]]
    hidden_RH = activate(pre_RP) if options.score_before_experts else activate(pre_RP) * scores_R1
    out_TD = adapted(hidden_RH, weights.down, down_adapter, to_tokens=True)
    return with_output_bias(out_TD, scores_TK, ids_TK, weights, options)


def with_output_bias(
    out_TD: Tensor, scores_TK: Tensor, ids_TK: Tensor, weights: Weights, options: Options
) -> Tensor:
    """In ops that autograd follows. An id of -1 matches no expert."""
    if (bias_ED := weights.down_bias) is None:
        return out_TD
    shares_TKE = (ids_TK[..., None] == torch.arange(len(bias_ED), device=ids_TK.device)).float()
    if not options.score_before_experts:
        shares_TKE = shares_TKE * scores_TK[..., None]
    # Autocast leaves the form in place alone.
    sum_TD = out_TD.to(torch.float32, copy=True).addmm_(shares_TKE.sum(1), bias_ED.float())
    return sum_TD.to(out_TD.dtype)
