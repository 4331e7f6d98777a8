"""A few tokens meet a few experts, so only those are cast. Nothing is kept, so nothing is stale.

T tokens, K experts per token, R = T * K slots, D model width.
"""

from typing import Any

import torch
from torch import Tensor

from ..backends.replay import replayed
from ..compat import arrived
from ..exchange.interface import Piece
from ..formats import E4M3, Gating, Routing
from ..ops import stages
from ..ops.library import Runner, runner
from ..ops.stages import Matrix
from ..weights.gathered import GatheredWeight
from . import passes
from .checks import check_experts
from .experts import Weights
from .options import Options


def is_decoding(ids_TK: Tensor, weights: Weights) -> bool:
    """Copying an expert and casting the copy moves about twice the bytes that a cast does."""
    return not torch.is_grad_enabled() and 0 < 2 * ids_TK.numel() <= weights.down.shape[0]


def _chosen(stack: Tensor, ids_R: Tensor) -> Tensor:
    if not isinstance(stack, GatheredWeight):
        return stack.index_select(0, ids_R)
    values = stack.tile_values.view(torch.uint8).index_select(0, ids_R).view(E4M3)
    return GatheredWeight(values, stack.tile_scales.index_select(0, ids_R), stack.dtype)


def chosen(record: Any, ids_TK: Tensor) -> Any:
    """`Weights` or an `Adapter` with one expert for each slot. It needs no host sync."""
    ids_R = ids_TK.flatten()
    return type(record)(*[_chosen(x, ids_R) if isinstance(x, Tensor) else x for x in record])


def own_ids(ids_TK: Tensor) -> Tensor:
    """Those of the `chosen` experts."""
    return torch.arange(ids_TK.numel(), device=ids_TK.device).view(ids_TK.shape)


@replayed
def _whole_layer(
    run_on: Runner,
    x_TD: Tensor,
    numbers: Tensor,
    scores_TK: Tensor,
    biases: list[Tensor | None],
    form: tuple[Any, ...],
    matrices: list[Matrix],
) -> Tensor:
    """`numbers` count from 0 to R, and `form` is the rest of a `Gating`."""
    routing = Routing(numbers[1:], numbers[:-1], numbers[:-1].view(scores_TK.shape))
    bias_RP, bias_RD = [passes.fp32(bias) for bias in biases]
    gating = Gating(passes.fp32(scores_TK), form[0], form[1], form[2], bias_RP)
    pre_RP = passes.gate_up(run_on, stages.cast_rows(run_on, x_TD), matrices[0], routing)
    hidden_RH, whole = passes.activate(run_on, pre_RP, routing, gating), Piece(None, x_TD.dtype)
    return passes.down(run_on, hidden_RH, routing, gating, matrices[1], bias_RD, whole)


def decoded_experts(
    x_TD: Tensor, scores_TK: Tensor, ids_TK: Tensor, weights: Weights, options: Options
) -> Tensor:
    """`apply_experts` while it `is_decoding`, which is all host time: one pass, and no sort."""
    check_experts(x_TD, scores_TK, ids_TK, weights, options.activation, ranks=1)
    x_TD, weights = arrived(x_TD), chosen(weights, ids_TK)
    numbers = torch.arange(ids_TK.numel() + 1, dtype=torch.int32, device=x_TD.device)
    biases = [weights.bias_as_rows_lie(), weights.down_bias]
    form = options.score_before_experts, options.activation, weights.layout
    matrices = [projection.matrix() for projection in weights.projections(options.policy)]
    run_on = runner(options.backend, x_TD)
    return _whole_layer(run_on, x_TD, numbers, arrived(scores_TK), biases, form, matrices)
