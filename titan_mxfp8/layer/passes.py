"""The expert layer's work between two transfers. Each pass is pure, so that it can be replayed.

V visitors (the tokens that this rank's experts serve), K experts per token, R routed rows,
E experts, D model width, H hidden width, P pre-activations of a row.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.replay import replayed
from ..compat import arrived
from ..exchange.interface import Piece
from ..formats import Gating, HiddenGrads, OutputBias, Routing, TiedRows, TiedTiles
from ..ops import stages
from ..ops.library import Runner
from ..ops.stages import Matrix
from .product import tied


def fp32(x: Tensor | None) -> Tensor | None:
    """Scores or a bias, as the kernels read them."""
    return None if x is None else arrived(x).float().contiguous()


def _cast(run_on: Runner, weight: Matrix | TiedTiles) -> TiedTiles:
    return weight if isinstance(weight, TiedTiles) else stages.cast_weight(run_on, weight, False)[0]


def _output_bias(bias_ED: Tensor | None, gating: Gating) -> OutputBias | None:
    scores_VK = None if gating.score_before else gating.scores_TK
    return None if bias_ED is None else OutputBias(bias_ED, scores_VK)


@replayed
def gate_up(
    run_on: Runner, tokens_VD: TiedRows, weight: Matrix | TiedTiles, routing: Routing
) -> Tensor:
    return stages.project(run_on, tokens_VD, _cast(run_on, weight), routing, torch.bfloat16)


@replayed
def receive(
    run_on: Runner,
    tokens_VD: Tensor | TiedRows,
    ids_VK: Tensor | None,
    E: int,
    R: int | None,
    w_gate_up: TiedTiles | None,
) -> tuple[TiedRows, Routing, Tensor | None]:
    """The visitors' cast and their rows. With a weight, also the rows' pre-activations."""
    tokens_VD = tied(run_on, tokens_VD)
    routing = Routing() if ids_VK is None else stages.route(run_on, ids_VK, E, R)
    pre_RP = None if w_gate_up is None else gate_up(run_on, tokens_VD, w_gate_up, routing)
    return tokens_VD, routing, pre_RP


@replayed
def activate(run_on: Runner, pre_RP: Tensor, routing: Routing, gating: Gating) -> TiedRows:
    return stages.activate(run_on, pre_RP, routing, gating)


@replayed
def down(
    run_on: Any,
    hidden_RH: TiedRows,
    routing: Routing,
    gating: Gating,
    weight: Matrix | TiedTiles,
    bias_ED: Tensor | None,
    piece: Piece,
) -> Tensor:
    """The sum of each visitor's experts. No op writes to an outbox, so that needs a backend."""
    columns, dtype, outbox_VN = piece
    if columns is not None:
        bias_ED = None if bias_ED is None else bias_ED[:, slice(*columns)].contiguous()
        if isinstance(weight, TiedTiles):
            weight = stages.cast_piece(weight, *columns)
        else:
            weight = stages.piece(weight, *columns, backward=False)
    operands = hidden_RH, _cast(run_on, weight), routing, dtype
    bias = _output_bias(bias_ED, gating)
    if outbox_VN is not None:
        return stages.summed(run_on, *operands, bias, outbox_VN)
    if bias is not None:
        return stages.biased_down(run_on, *operands, bias)
    return stages.down(run_on, *operands)


class RowGrads(NamedTuple):
    grad_VD: TiedRows  # the output's gradient, as it is cast
    grad_RH: Tensor


@replayed
def row_grads(
    run_on: Runner, received_VD: Tensor | TiedRows, weight: Matrix, routing: Routing
) -> RowGrads:
    """The start of `through_down`."""
    grad_VD = tied(run_on, received_VD)
    return RowGrads(grad_VD, stages.rows_grad(run_on, grad_VD, weight, routing, torch.bfloat16))


@replayed
def through_down(
    run_on: Runner,
    received_VD: Tensor | TiedRows,
    started: RowGrads | None,
    pre_RP: Tensor,
    routing: Routing,
    gating: Gating,
    weight: Matrix,
    bias_ED: Tensor | None,
    tokens_VD: TiedRows | None,
) -> tuple[TiedRows, HiddenGrads, Tensor | None]:
    """The output's gradient as it is cast, those back to the pre-activations, and the bias's."""
    grad_VD, grad_RH = started or row_grads(run_on, received_VD, weight, routing)
    grads = stages.activation_grads(run_on, grad_RH, pre_RP, routing, gating, tokens_VD, grad_VD)
    del grad_RH
    if (bias := _output_bias(bias_ED, gating)) is None:
        return grad_VD, grads, None
    bias_grad_ED, term_VK = stages.down_bias_grads(run_on, received_VD, routing, bias)
    if term_VK is not None:
        grads = HiddenGrads(*grads[:3], term_VK.add_(grads.scores_TK), grads.bias_EP)  # type: ignore[arg-type]
    return grad_VD, grads, bias_grad_ED


@replayed
def through_gate_up(
    run_on: Any, grad_RP: TiedRows, weight: Matrix, routing: Routing, piece: Piece
) -> Tensor:
    """The gradient of each visitor."""
    columns, dtype, outbox_VN = piece
    if columns is not None:
        weight = stages.piece(weight, *columns, backward=True)
    if outbox_VN is None:
        return stages.input_grad(run_on, grad_RP, weight, routing, dtype)
    w_ENP = stages.transposed(run_on, weight)
    return stages.summed(run_on, grad_RP, w_ENP, routing, dtype, None, outbox_VN)
