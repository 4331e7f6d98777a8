"""The exchange by node: the all-to-all, twice.

A token crosses the network once for each node that holds any of its experts. There a relay, the
rank with the sender's local index, passes it on to the ranks of those experts, and sums their
replies. The hop across the network is the one that is in flight when a method returns.

T tokens, K experts per token, N nodes of L ranks, P ranks, U tokens that this rank relays,
V visitors, D model width, C columns of counts.
"""

from functools import partial

import torch
from torch import Tensor

from .. import compat
from ..backends.interface import Backend
from ..formats import TiedRows
from . import pieces
from .all_to_all import AllToAll, both
from .counts import Counts
from .interface import Exchange, Grads, InFlight, Replies, Terms, Visitors
from .nodes import node_group
from .streams import aside
from .wire import Splits

# A sender counts for both hops. It tells each rank the rows and the slots that will end there. It
# tells its relays the same of their nodes, and then the rows for each of the node's L ranks.
RANK, NODE, FAN_OUT = 0, 2, 4  # the first column of each


class ByNode(Exchange):
    def __init__(self, backend: Backend, ids_TK: Tensor, terms: Terms, counts: Counts, L: int):
        self.backend, self.terms, self.counts, self.L = backend, terms, counts, L
        (T, K), E, N = ids_TK.shape, terms.experts_per_rank, counts.group.size() // L
        relays_NC = counts.ours_PC[counts.group.rank() % L :: L]
        backend.destinations(ids_TK, E, counts.ours_PC)
        node_TK = backend.destinations(ids_TK, L * E, relays_NC[:, NODE:])
        relays_NC[:, FAN_OUT : FAN_OUT + L] = counts.ours_PC[:, RANK].view(N, L)
        counts.send()
        # To the first hop, a node is one rank that holds all of its experts.
        terms, load = terms._replace(experts_per_rank=L * E), partial(counts.load, NODE)
        self.across = AllToAll(backend, ids_TK, terms, node_TK, N, T * min(K, N), load)

    def _plan_within(self, ids_UK: Tensor) -> AllToAll:
        """The ids count from this node's first expert, and are -1 for another node's."""
        L, E, group = self.L, self.terms.experts_per_rank, self.counts.group
        (_, theirs), hop = self.counts.agreed, node_group(group) or group
        receives, sends, first = [0] * hop.size(), [0] * hop.size(), hop.rank() // L * L
        for index in range(L):
            receives[first + index] = sum(theirs[RANK][index::L])
            sends[first + index] = sum(theirs[FAN_OUT + index])
        load = self.counts.load(RANK)._replace(splits=Splits(receives, sends, hop))

        # `destinations` refuses -1, so those slots go to one more rank, which is then struck out.
        self.is_away_UK = ids_UK < 0
        padded_UK = ids_UK.masked_fill(self.is_away_UK, L * E)
        rank_UK = self.backend.destinations(padded_UK, E, ids_UK.new_zeros(L + 1, 2))
        rank_UK.masked_fill_(self.is_away_UK, -1)
        within = AllToAll(self.backend, ids_UK, self.terms, rank_UK, L, sum(sends), lambda: load)
        within.is_kept = False  # it has the more rows, and is quick to repeat
        return within

    def dispatch(self, x_TD: Tensor, scores_TK: Tensor | None) -> InFlight[Visitors]:
        arrive = self.across.dispatch(x_TD, scores_TK)

        def relay() -> Visitors:
            tokens_UD, scores_UK, ids_UK, _ = arrive()
            assert ids_UK is not None
            if not hasattr(self, "within"):  # or this is a recomputation
                with compat.hidden_from_modes():
                    self.within = self._plan_within(ids_UK)
            return self.within.dispatch(tokens_UD, scores_UK)()

        return relay

    def dispatch_grad(self, grad_TD: Tensor) -> InFlight[Tensor | TiedRows]:
        arrive = self.across.dispatch_grad(grad_TD)
        # Both hops run beside what a checkpoint recomputes.
        return aside(lambda: self.within.dispatch_grad(arrive())(), grad_TD.device)

    def combine(self, replies: Replies, dtype: torch.dtype) -> InFlight[Tensor]:
        cuts = pieces.for_two_hops(self.across.most_rows, self.terms.model_width)
        return self.across.combine_in(cuts, lambda piece: self.within.summed(replies(piece)), dtype)

    def combine_grads(
        self, replies: Replies | None, grad_VK: Tensor | None, dtype: torch.dtype
    ) -> InFlight[Grads]:
        grad_UK = None
        if grad_VK is not None:
            # No row carries another node's slot. Any will do, since the sender never reads it.
            self.within.carrier_TK.masked_fill_(self.is_away_UK, 0)
            grad_UK = self.within.combine_scores(grad_VK)()
        tokens = None if replies is None else self.combine(replies, dtype)
        return both(tokens, None if grad_UK is None else self.across.combine_scores(grad_UK))
