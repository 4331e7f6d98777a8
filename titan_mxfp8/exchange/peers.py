"""Keeps one window for each group, large enough for its layers' calls."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .. import compat
from .counts import check_terms
from .interface import Terms
from .peer_memory import Post, Sizes
from .window import Window, refuse_together
from .wire import Wire

GIB = 2**30


class Needs(NamedTuple):
    """What a layer tells of itself when it asks for peer memory."""

    most_tokens: int | None  # in one call on any rank, if the host knows
    scratch_per_row: int  # the bytes that its passes hold at once

    def bytes(self, sizes: Sizes) -> int:
        """Beside the window: the tokens and their gradients, and every row that there could be."""
        return sizes.P * sizes.C * (2 * sizes.wire.row_bytes + sizes.K * self.scratch_per_row)


def sizes_for(tokens: int, terms: Terms, ranks: int) -> Sizes:
    wire = Wire(terms.model_width, terms.dispatch_in_mxfp8)
    return Sizes(ranks, max(tokens + -tokens % 32, 32), terms.top_k, wire)


def shortage(needed: int, free: int) -> str | None:
    if needed <= free:
        return None
    return (
        f"it needs {needed / GIB:.1f} GiB for the most uneven routing, and rank {dist.get_rank()} "
        f"has {free / GIB:.1f} GiB free"
    )


def _kind_of_window(group: dist.ProcessGroup) -> type[Window]:
    """A group whose peers are not real brings its own."""
    return getattr(group, "window", Window)


class _Peers:
    def __init__(self) -> None:
        self.post: Post | None = None
        self.hosts: dist.ProcessGroupGloo | None = None

    def agree(
        self, tokens: int, terms: Terms, group: dist.ProcessGroup, device: torch.device
    ) -> int:
        """The most tokens of any rank. Only the hosts talk, so no GPU is waited for."""
        if self.hosts is None:
            store = dist.PrefixStore("titan_mxfp8", group.get_group_store())
            timeout = compat.timeout_of(group, device)()
            self.hosts = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
        own = torch.tensor([tokens, *terms, True], device="cpu")
        everyone = own.new_empty(group.size(), len(own))
        self.hosts.allgather([list(everyone)], [own]).wait()  # type: ignore[attr-defined]
        by_rank, *columns = everyone.T.tolist()
        check_terms(columns)
        return max(by_rank)


_known: WeakKeyDictionary[dist.ProcessGroup, _Peers] = WeakKeyDictionary()


def check(group: dist.ProcessGroup, device: torch.device, backend: str) -> None:
    """Raises `NoPeerMemory` where it is missing. A collective, until it has passed once."""
    if group not in _known:
        _kind_of_window(group).check(group, device, backend)
        _known[group] = _Peers()


def close(group: dist.ProcessGroup) -> None:
    """Frees the window, once no plan uses it."""
    if peers := _known.get(group):
        peers.post = None


def post_for(
    tokens: int,
    terms: Terms,
    needs: Needs,
    group: dist.ProcessGroup,
    device: torch.device,
    backend: str,
) -> Post:
    """A collective with host syncs the first time, and whenever the window has to grow."""
    check(group, device, backend)
    peers = _known[group]
    most = needs.most_tokens or peers.agree(tokens, terms, group, device)
    sizes = sizes_for(most, terms, group.size())
    if peers.post is None or peers.post.sizes != sizes:
        with torch.inference_mode(False):  # or no later call could write to it
            old = peers.post.window if peers.post else None
            peers.post = Post(_window(old, sizes, needs, group, device), sizes)
    return peers.post


def _window(
    old: Window | None, sizes: Sizes, needs: Needs, group: dist.ProcessGroup, device: torch.device
) -> Window:
    wanted = [max(pair) for pair in zip(sizes.outboxes(), old.sizes if old else (0, 0, 0))]  # noqa: B905
    if old and old.sizes == wanted:
        return old
    if device.type == "cuda":
        torch.cuda.empty_cache()  # a window cannot use what torch's allocator holds
        free = torch.cuda.mem_get_info(device)[0]
        refuse_together(shortage(sum(wanted) + needs.bytes(sizes), free), group)
    return _kind_of_window(group)(group, device, wanted)
