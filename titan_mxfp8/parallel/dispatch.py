"""The expert layer across ranks. A token goes once to each rank that holds any of its experts.

T tokens, K experts per token, E experts per rank, P ranks, D model width, W bytes per row,
S rows that this rank sends, V rows that it receives (its visitors).
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from ..backends import select
from ..backends.interface import MX, Backend
from ..ops import experts
from ..ops.experts import Options, Weights
from .all_to_all import Exchange, Wire, arrived, wait


def plan(backend: Backend, ids_TK: Tensor, E: int, P: int) -> tuple[Tensor, Tensor, Tensor]:
    """Routes tokens to ranks: the row of each slot, the slot of each row, and counts.

    Of a token's slots on one rank, only the first has a row. The counts, [P, 2], are those of the
    rows and of the slots that go to each rank.
    """
    T, K = ids_TK.shape
    slot_ends_P = backend.route(ids_TK, E * P).offs_E[E - 1 :: E]  # also checks the ids
    rank_TK = ids_TK // E
    if K > 1:
        repeated_TK = (rank_TK[:, :, None] == rank_TK[:, None, :]).tril_(-1).any(2)
        rank_TK.masked_fill_(repeated_TK, -1)
    row_ends_P, slot_S, row_TK = backend.route(rank_TK, P, T * min(K, P))
    assert slot_S is not None and row_TK is not None
    ends_P2 = torch.stack([row_ends_P, slot_ends_P], 1)
    return row_TK, slot_S, F.pad(ends_P2, (0, 0, 1, 0)).diff(dim=0)


def _agree(counts_P2: Tensor, group: ProcessGroup) -> tuple[Exchange, int]:
    """The exchange of rows, and the count of slots that this rank's experts will serve."""
    ones = [1] * group.size()
    theirs_P2 = wait(Exchange(ones, ones, group).start(counts_P2))
    counts_P4 = torch.cat([theirs_P2, counts_P2], 1).cpu()  # the layer's one host sync
    receives, slots, sends, _ = counts_P4.T.tolist()
    # Op-level checkpointing replays the forward pass's counts. Were they too low for the routing
    # that it has just recomputed, rows would be written past the end of their buffer.
    torch._assert_async(
        counts_P2[:, 0].sum() == sum(sends),
        "activation checkpointing recomputed another routing: the layer must be deterministic",
    )
    return Exchange(receives, sends, group), sum(slots)


def pack(backend: Backend, wire: Wire, x_TD: Tensor, row_TK: Tensor, slot_S: Tensor) -> Tensor:
    """Each token in each of its rows on the wire, cast once."""
    bytes_SW = wire.empty(len(slot_S), x_TD.device)
    tokens_SD = wire.tokens_of(bytes_SW)
    if isinstance(tokens_SD, MX):
        backend.quantize_into(x_TD, row_TK, tokens_SD)
    else:
        torch.index_select(x_TD.bfloat16(), 0, slot_S // row_TK.shape[1], out=tokens_SD)
    return bytes_SW


def pack_choices(
    wire: Wire, bytes_SW: Tensor, scores_TK: Tensor, ids_TK: Tensor, slot_S: Tensor
) -> None:
    """Every row carries all of its token's scores and ids, and the receiver picks its own."""
    choices_T2K = torch.cat([scores_TK.float().view(torch.int32), ids_TK.int()], 1)
    torch.index_select(choices_T2K, 0, slot_S // ids_TK.shape[1], out=wire.extras_of(bytes_SW))


def unpack_choices(
    wire: Wire, bytes_VW: Tensor, E: int, rank: int | Tensor
) -> tuple[Tensor, Tensor]:
    """The visitors' scores and local expert ids. Another rank's expert is -1."""
    scores_VK, ids_VK = wire.extras_of(bytes_VW).chunk(2, 1)
    local_VK = (ids_VK % E).masked_fill_(ids_VK // E != rank, -1)
    return scores_VK.view(torch.float32).contiguous(), local_VK


def gather_score_grads(grads_SK: Tensor, row_TK: Tensor) -> Tensor:
    """Each slot's gradient is zero on all ranks but its expert's, so a sum picks it."""
    return F.pad(grads_SK, (0, 0, 0, 1))[row_TK].sum(1)  # row -1 is zero


class _Start(torch.autograd.Function):
    """All of the layer but the sum of the replies, and all of its backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        options: Options,
        group: ProcessGroup,
        ids_TK: Tensor,
        x_TD: Tensor,
        scores_TK: Tensor,
        *tensors: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        backend, weights = select(x_TD.device, options.backend), Weights(*tensors)
        x_TD, ids_TK, E = arrived(x_TD), arrived(ids_TK), weights.down.shape[0]
        row_TK, slot_S, counts_P2 = plan(backend, ids_TK, E, group.size())
        exchange, slots = _agree(counts_P2, group)
        slot_S = slot_S[: sum(exchange.sends)]

        wire = Wire(x_TD.shape[1], options.dispatch == "mxfp8", extras=2 * ids_TK.shape[1])
        bytes_SW = pack(backend, wire, x_TD, row_TK, slot_S)
        pack_choices(wire, bytes_SW, scores_TK, ids_TK, slot_S)
        bytes_VW = wait(exchange.start(bytes_SW))
        del bytes_SW

        choices = unpack_choices(wire, bytes_VW, E, group.rank())
        out_VD, saved = experts.forward(
            wire.tokens_of(bytes_VW), *choices, weights, options, torch.bfloat16, slots
        )
        replies_SD = exchange.reverse().start(out_VD)

        ctx.save_for_backward(row_TK, slot_S, *choices, *weights, *saved)
        ctx.options, ctx.exchange, ctx.wire = options, exchange, wire._replace(extras=0)
        ctx.mark_non_differentiable(replies_SD, row_TK)
        ctx.set_materialize_grads(False)
        # The stand-in holds one element. Through it the output's gradient arrives here whole,
        # to be cast once, and not as a copy for each reply.
        return x_TD.new_empty(()).expand(x_TD.shape), replies_SD, row_TK

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_TD: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        row_TK, slot_S, scores_VK, ids_VK, *rest = ctx.saved_tensors
        backend, wire = select(grad_TD.device, ctx.options.backend), ctx.wire
        needs_x, needs_scores, *needs = ctx.needs_input_grad[3:]
        bytes_VW = wait(ctx.exchange.start(pack(backend, wire, arrived(grad_TD), row_TK, slot_S)))
        grad_VD, grad_VK, *weight_grads = experts.backward(
            wire.tokens_of(bytes_VW),
            rest[len(needs) :],
            scores_VK,
            ids_VK,
            Weights(*rest[: len(needs)]),
            ctx.options,
            x_dtype=torch.bfloat16 if needs_x else None,
            needs=needs,
        )
        del bytes_VW
        reply = ctx.exchange.reverse().start
        grad_x = reply(grad_VD) if needs_x else None
        grad_scores = reply(grad_VK) if needs_scores else None
        if grad_x is not None:
            grad_x = backend.combine(wait(grad_x), row_TK, grad_TD.dtype)
        if grad_scores is not None:
            grad_scores = gather_score_grads(wait(grad_scores), row_TK)
        return None, None, None, grad_x, grad_scores, *weight_grads


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stand_in_TD: Tensor, replies_SD: Tensor, row_TK: Tensor, backend: str
    ) -> Tensor:
        # A checkpoint's recomputation may stop at the last saved tensor. It must get this far,
        # or the replies would never be waited for, and never be freed.
        ctx.save_for_backward(row_TK)
        return select(row_TK.device, backend).combine(wait(replies_SD), row_TK, stand_in_TD.dtype)

    @staticmethod
    def backward(ctx: Any, grad_TD: Tensor) -> tuple[Tensor | None, ...]:
        return grad_TD, None, None, None


_finish = torch.compiler.disable(_Finish.apply)


class Pending(NamedTuple):
    """The layer's output, which may still be in flight. A tuple, so FSDP's hooks see into it."""

    out_TD: Tensor  # a stand-in while there are replies to add up
    replies_SD: Tensor | None = None
    row_TK: Tensor | None = None
    backend: str = "auto"

    def wait(self) -> Tensor:
        return self.out_TD if self.replies_SD is None else _finish(*self)


@torch.compiler.disable  # the shapes depend on the data, and a graph has nothing to fuse here
def start(
    x: Tensor, scores: Tensor, ids: Tensor, weights: Weights, options: Options, group: ProcessGroup
) -> Pending:
    out_TD, replies_SD, row_TK = _Start.apply(options, group, ids, x, scores, *weights)
    return Pending(out_TD, replies_SD, row_TK, options.backend)
