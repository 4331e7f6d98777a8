"""Which ranks of a group share a node, by the launcher's environment."""

import math
import os
from datetime import timedelta
from itertools import groupby
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

T = TypeVar("T")
_known: WeakKeyDictionary[dist.ProcessGroup, int] = WeakKeyDictionary()
_own_node: WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = WeakKeyDictionary()


def gathered(value: T, group: dist.ProcessGroup | None) -> list[T]:
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _variable(name: str) -> int:
    """-1 if it is missing or unfit. An error on one rank would leave the others waiting."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 10 else -1


def _nodes(group: dist.ProcessGroup, device: torch.device) -> list[object]:
    """Each rank's node, or None. All ranks get the same list, whatever their variables."""
    own = torch.tensor([[_variable("GROUP_RANK"), _variable("LOCAL_WORLD_SIZE")]], device=device)
    everyone = own.new_empty(group.size(), 2)
    dist.all_gather_into_tensor(everyone, own, group)
    nodes, sizes = everyone.T.tolist()
    if min(nodes) >= 0:
        return nodes
    ranks = dist.get_process_group_ranks(group)
    return [(n, rank // n) if n > 0 else None for rank, n in zip(ranks, sizes, strict=True)]


def spans_nodes(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether the launcher says so. A collective, with a host sync."""
    return len(set(_nodes(group, device)) - {None}) > 1


def ranks_per_node(group: dist.ProcessGroup, device: torch.device) -> int:
    """It divides the group's size: nodes of 8 and 4 ranks count as three nodes of 4.

    The first call for a group is a collective, with a host sync.
    """
    if (size := _known.get(group)) is None:
        nodes = groupby(_nodes(group, device))
        sizes = [1 if node is None else len(list(ranks)) for node, ranks in nodes]
        size = _known[group] = math.gcd(*sizes)
    return size


def _ranks_here(group: dist.ProcessGroup, device: torch.device) -> list[int]:
    """Those on this node, if they are a hop of their own. A new group would sort them."""
    size, ranks = ranks_per_node(group, device), dist.get_process_group_ranks(group)
    first = group.rank() // size * size
    return ranks[first : first + size] if 1 < size < len(ranks) and ranks == sorted(ranks) else []


def make_node_groups(
    group: dist.ProcessGroup | None, device: torch.device, timeout: timedelta | None = None
) -> None:
    """A group does one collective at a time, so the hop within a node gains from one of its own.

    Every rank of the job must call this at once, which only a host can promise. One that has no
    experts passes None.
    """
    own = () if group is None else tuple(_ranks_here(group, device))
    for ranks in dict.fromkeys(filter(None, gathered(own, None))):
        made = dist.new_group(ranks, timeout)
        if group is not None and ranks == own:
            _own_node[group] = made


def node_group(group: dist.ProcessGroup) -> dist.ProcessGroup | None:
    """That of its ranks on this node, if one was made."""
    return _own_node.get(group)
