"""The exchange by all-to-all. A token goes once to each rank that holds any of its experts.

T tokens, K experts per token, P ranks, D model width, W bytes per row, S rows that this rank
sends, V rows that it receives, N columns of a piece.
"""

from __future__ import annotations  # or each call would evaluate those of its inner functions

from collections.abc import Callable

import torch
from torch import Tensor

from .. import compat
from ..backends.interface import Backend
from ..formats import TiedRows
from . import pieces
from .counts import Counts
from .interface import Exchange, Grads, InFlight, Piece, Replies, Terms, Visitors
from .streams import give_way
from .wire import Load, Wire


def by_rank(backend: Backend, ids_TK: Tensor, terms: Terms, counts: Counts) -> AllToAll:
    (T, K), P = ids_TK.shape, counts.group.size()
    rank_TK = backend.destinations(ids_TK, terms.experts_per_rank, counts.ours_PC)
    counts.send()
    return AllToAll(backend, ids_TK, terms, rank_TK, P, T * min(K, P), counts.load)


class AllToAll(Exchange):
    """One hop. `rank_TK` is the `destinations` of the ids among so many `ranks`.

    It sends at most `capacity` rows. `load` says how many, and may wait for the GPU.
    """

    is_kept = True  # op-level checkpointing keeps what `dispatch` receives

    def __init__(
        self,
        backend: Backend,
        ids_TK: Tensor,
        terms: Terms,
        rank_TK: Tensor,
        ranks: int,
        capacity: int,
        load: Callable[[], Load],
    ) -> None:
        self.backend, self.ids_TK, self.terms = backend, ids_TK, terms
        self.ranks, self.capacity, self.load = ranks, capacity, load
        _, self.slot_S, self.row_TK = self.routing = backend.route(rank_TK, ranks, capacity)

    def _pack(self, wire: Wire, x_TD: Tensor | TiedRows, rows: int) -> Tensor:
        """Each token in each of its rows, cast once."""
        bytes_SW = wire.empty(rows, self.ids_TK.device)
        if wire.mxfp8:
            self.backend.quantize_into(x_TD, self.row_TK, TiedRows(*wire.mxfp8_of(bytes_SW)))
        else:
            assert isinstance(x_TD, Tensor) and self.slot_S is not None
            token_S = self.slot_S[: sum(self.load().splits.sends)] // self.terms.top_k
            out_SD = wire.bf16_of(bytes_SW[: len(token_S)])
            torch.index_select(x_TD.bfloat16(), 0, token_S, out=out_SD)
        return bytes_SW

    def dispatch(self, x_TD: Tensor | TiedRows, scores_TK: Tensor | None) -> InFlight[Visitors]:
        D, K, E, mxfp8 = self.terms[:4]
        assert scores_TK is not None and self.row_TK is not None
        # With room for the most rows that there can be, the GPU packs while the host waits.
        wire = Wire(D, mxfp8, extras=2 * K)
        bytes_SW = self._pack(wire, x_TD, self.capacity)
        self.carrier_TK = self.backend.write_choices(
            scores_TK, self.ids_TK, self.row_TK, E, wire.extras_of(bytes_SW)
        )
        self.splits, slots, most_tokens = self.load()
        self.most_rows = most_tokens * min(K, self.ranks)
        bytes_SW = bytes_SW[: sum(self.splits.sends)]
        if self.is_kept:
            receive = compat.start_all_to_all(bytes_SW, *self.splits)
        else:
            receive = self.splits.start(bytes_SW)

        def visitors() -> Visitors:
            bytes_VW = receive()
            return Visitors(wire.tokens_of(bytes_VW), *wire.choices_of(bytes_VW), slots)

        return visitors

    def dispatch_grad(self, grad_TD: Tensor | TiedRows) -> InFlight[Tensor | TiedRows]:
        wire = Wire(self.terms.model_width, self.terms.dispatch_in_mxfp8)
        receive = self.splits.start(self._pack(wire, grad_TD, sum(self.splits.sends)))
        return lambda: wire.tokens_of(receive())

    def summed(self, replies_VN: Tensor) -> Tensor:
        """A relay's `combine` of one piece, which it needs at once."""
        receive = self.splits.reverse().start(replies_VN)
        return self.backend.combine(receive(), self.routing, replies_VN.dtype)

    def combine_in(
        self, cuts: pieces.Pieces, replies: Replies, dtype: torch.dtype
    ) -> InFlight[Tensor]:
        back = self.splits.reverse()
        receives = [back.start(replies(Piece(columns))) for columns in cuts]
        give_way(self.ids_TK.device)  # for the earlier pieces, the next one's cast does that

        def sums() -> Tensor:
            out_TD = self.ids_TK.new_empty(len(self.ids_TK), self.terms.model_width, dtype=dtype)
            for columns, receive in zip(cuts, receives, strict=True):
                into_TN = pieces.of(out_TD, columns)
                self.backend.combine(receive(), self.routing, dtype, into_TD=into_TN)
            return out_TD

        return sums

    def combine(self, replies: Replies, dtype: torch.dtype) -> InFlight[Tensor]:
        cuts = pieces.for_one_hop(self.most_rows, self.terms.model_width)
        return self.combine_in(cuts, replies, dtype)

    def combine_scores(self, grad_VK: Tensor) -> InFlight[Tensor]:
        receive = self.splits.reverse().start(grad_VK)
        return lambda: receive().gather(0, self.carrier_TK)

    def combine_grads(
        self, replies: Replies | None, grad_VK: Tensor | None, dtype: torch.dtype
    ) -> InFlight[Grads]:
        # The weights' gradients hide it whole. The scores go last, since a collective that
        # waits for another finds no free SM until a GEMM ends.
        tokens = None if replies is None else self.combine_in(pieces.WHOLE, replies, dtype)
        return both(tokens, None if grad_VK is None else self.combine_scores(grad_VK))


def both(tokens: InFlight[Tensor] | None, scores: InFlight[Tensor] | None) -> InFlight[Grads]:
    return lambda: [None if arrive is None else arrive() for arrive in (tokens, scores)]
