"""The exchange through peer memory. The host never learns how many tokens go where.

A rank casts its tokens once into its outbox, and each peer fetches those that chose its experts.
Every token of the node has a fixed place among a rank's visitors, in the all-to-all's order. So any
routing fits, and the results have the all-to-all's bits.

T tokens, C the most tokens of any rank, K experts per token, P ranks, V = P * C visitors,
D model width, W bytes per row, N columns of a piece.
"""

from __future__ import annotations  # or each call would evaluate those of its inner functions

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..backends.interface import Backend
from ..formats import Choices, TiedRows
from . import pieces
from .interface import Columns, Exchange, Grads, InFlight, Piece, Replies, Terms, Visitors
from .window import Traffic, Window
from .wire import Wire

TOKENS, GRADS, REPLIES = range(3)  # the outboxes
Result = TypeVar("Result")


class Sizes(NamedTuple):
    P: int
    C: int  # a multiple of 32
    K: int
    wire: Wire

    def outboxes(self) -> tuple[int, int, int]:
        """The bytes of each."""
        P, C, K, wire = self
        return C * (wire.row_bytes + 8 * K), C * wire.row_bytes, P * C * (2 * wire.width + 4 * K)


class Post:
    """A window, with this rank's outboxes as tensors of one size."""

    def __init__(self, window: Window, sizes: Sizes) -> None:
        self.window, self.sizes = window, sizes
        (P, C, K, wire), W = sizes, sizes.wire.row_bytes
        tokens, grads, replies = (
            outboxes.each[window.rank][:size]
            for outboxes, size in zip(window.outboxes, sizes.outboxes(), strict=True)
        )
        self.rows = [wire.tokens_of(box[: C * W].view(C, W)) for box in (tokens, grads)]
        self.choices_C2K = tokens[C * W :].view(torch.int32).view(C, 2 * K)
        replies, score_grads = replies.split([2 * P * C * wire.width, 4 * P * C * K])
        self.replies_VD = replies.view(torch.bfloat16).view(P * C, wire.width)
        self.score_grads_VK = score_grads.view(torch.float32).view(P * C, K)


class PeerMemory(Exchange):
    is_padded = True

    def __init__(self, backend: Backend, ids_TK: Tensor, terms: Terms, post: Post) -> None:
        self.backend, self.ids_TK, self.terms, self.post = backend, ids_TK, terms, post
        unread_P2 = ids_TK.new_empty(post.sizes.P, 2, dtype=torch.int32)
        self.rank_TK = backend.destinations(ids_TK, terms.experts_per_rank, unread_P2)
        self.present = self.rank_TK.new_empty(post.sizes.P * post.sizes.C // 32)

    def _write(self, outbox: int, x_TD: Tensor) -> None:
        self.post.window.claim(outbox)
        if isinstance(rows := self.post.rows[outbox], TiedRows):
            self.backend.quantize_into(x_TD, None, rows)
        else:
            rows[: len(x_TD)] = x_TD

    def _fetch(self, outbox: int, choices: Choices | None) -> InFlight[Tensor | TiedRows]:
        window, (P, C, K, wire) = self.post.window, self.post.sizes
        bytes_VW = wire.empty(P * C, self.ids_TK.device)
        fetch = self.backend.fetch_rows
        read = partial(fetch, window.outboxes[outbox], bytes_VW, self.present, choices)
        traffic = Traffic(self.rank_TK, wire.row_bytes + 8 * K * (outbox == TOKENS))
        return _after(window.share(outbox, read, traffic), wire.tokens_of(bytes_VW))

    def dispatch(self, x_TD: Tensor, scores_TK: Tensor | None) -> InFlight[Visitors]:
        assert scores_TK is not None
        (P, C, K, _), T, written_C2K = self.post.sizes, x_TD.shape[0], self.post.choices_C2K
        self._write(TOKENS, x_TD)
        if T < C:
            written_C2K[T:] = -1
        torch.cat([scores_TK.view(torch.int32), self.ids_TK], 1, out=written_C2K[:T])
        scores_VK, ids_VK = scores_TK.new_empty(P * C, K), self.rank_TK.new_empty(P * C, K)
        arrive = self._fetch(TOKENS, Choices(scores_VK, ids_VK, self.terms.experts_per_rank))
        return lambda: Visitors(arrive(), scores_VK, ids_VK, P * C * K)

    def dispatch_grad(self, grad_TD: Tensor) -> InFlight[Tensor | TiedRows]:
        self._write(GRADS, grad_TD)
        return self._fetch(GRADS, None)

    def _share_replies(
        self, columns: Columns | None, out_TD: Tensor | None, out_TK: Tensor | None
    ) -> Callable[[], None]:
        window, shape_VD = self.post.window, self.post.replies_VD.shape
        out_TN = None if out_TD is None else pieces.of(out_TD, columns)
        where = window.outboxes[REPLIES], shape_VD, self.rank_TK
        read = partial(
            self.backend.fetch_sums, *where, out_TN, out_TK, columns[0] if columns else 0
        )
        row_bytes = 0 if out_TN is None else 2 * out_TN.shape[1]
        row_bytes += 0 if out_TK is None else 4 * out_TK.shape[1]
        return window.share(REPLIES, read, Traffic(self.rank_TK, row_bytes))

    def _make(self, replies: Replies, columns: Columns | None) -> None:
        replies(Piece(columns, outbox_VN=pieces.of(self.post.replies_VD, columns)))

    def _empty(self, width: int, dtype: torch.dtype) -> Tensor:
        return self.rank_TK.new_empty(len(self.rank_TK), width, dtype=dtype)

    def combine(self, replies: Replies, dtype: torch.dtype) -> InFlight[Tensor]:
        (P, C, K, _), D = self.post.sizes, self.terms.model_width
        out_TD = self._empty(D, dtype)
        self.post.window.claim(REPLIES)  # once, since each piece has its own columns
        for columns in pieces.for_peers(C * min(K, P), D):
            self._make(replies, columns)
            wait = self._share_replies(columns, out_TD, None)
        return _after(wait, out_TD)  # the reads end in their order

    def combine_grads(
        self, replies: Replies | None, grad_VK: Tensor | None, dtype: torch.dtype
    ) -> InFlight[Grads]:
        """In one piece, which the weights' gradients hide."""
        if replies is None and grad_VK is None:
            return lambda: (None, None)
        out_TD = out_TK = None
        self.post.window.claim(REPLIES)
        if replies is not None:
            self._make(replies, None)
            out_TD = self._empty(self.terms.model_width, dtype)
        if grad_VK is not None:
            self.post.score_grads_VK.copy_(grad_VK)
            out_TK = self._empty(self.terms.top_k, torch.float32)
        return _after(self._share_replies(None, out_TD, out_TK), (out_TD, out_TK))


def _after(wait: Callable[[], None], result: Result) -> InFlight[Result]:
    def arrive() -> Result:
        wait()
        return result

    return arrive
