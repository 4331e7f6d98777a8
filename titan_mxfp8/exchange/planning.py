"""Chooses the exchange for a group, and plans it once for a routing.

T tokens, K experts per token, L ranks of the group on a node.
"""

import logging
from functools import cache

import torch.distributed as dist
from torch import Tensor

from .. import compat
from ..backends import backend_name, select
from .all_to_all import by_rank
from .by_node import FAN_OUT, ByNode
from .counts import Counts
from .interface import Exchange, Terms
from .nodes import ranks_per_node
from .peer_memory import PeerMemory
from .peers import Needs, post_for


@cache
def _say_once(most_tokens: int) -> None:
    logging.getLogger(__name__).warning(
        f"A batch exceeds the config's {most_tokens} tokens, so it goes by all-to-all. Unless that "
        'is so on all ranks at once, they will time out: set mxfp8.exchange = "all_to_all".'
    )


def _choose(
    ids_TK: Tensor, terms: Terms, group: dist.ProcessGroup, backend: str, needs: Needs | None
) -> Exchange:
    device = ids_TK.device
    if needs is not None and 0 < (needs.most_tokens or 0) < ids_TK.shape[0]:
        _say_once(needs.most_tokens)
    elif needs is not None:
        post = post_for(ids_TK.shape[0], terms, needs, group, device, backend)
        return PeerMemory(select(device, backend), ids_TK, terms, post)
    ties = terms.dispatch_in_mxfp8 and backend_name(device, backend) == "hopper"
    has_relays = 1 < (L := ranks_per_node(group, device)) < group.size()
    # No term may change the size of the counts, by which ranks learn that their terms differ.
    counts = Counts(FAN_OUT + L if has_relays else 2, (*terms, ties), group, ids_TK)
    if has_relays and terms.top_k > 1:  # or a token crosses the network at most once anyway
        return ByNode(select(device, backend), ids_TK, terms, counts, L)
    return by_rank(select(device, backend), ids_TK, terms, counts)


def plan(
    ids_TK: Tensor, terms: Terms, group: dist.ProcessGroup, backend: str, needs: Needs | None = None
) -> Exchange:
    """Through peer memory if there are `needs` for it.

    A checkpoint's recomputation gets the forward pass's plan, and so waits for no counts.
    """
    with compat.hidden_from_modes():  # op-level checkpointing expects the same ops both times
        (exchange, planned_TK), is_old = compat.remembered(
            lambda: (_choose(ids_TK, terms, group, backend, needs), ids_TK)
        )
        if is_old:
            compat.assert_on_device(
                (ids_TK == planned_TK).all(),
                "activation checkpointing recomputed another routing: the layer must be "
                "deterministic",
            )
    return exchange
