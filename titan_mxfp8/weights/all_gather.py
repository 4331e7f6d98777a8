"""FSDP's all-gather in MXFP8: each rank casts its own shard, and the tiles travel.

Values go in FSDP's own all-gather. The scales of a whole FSDP group go in one max-reduction before
it, to which each rank gives what its rows need. So a shard may be thinner than a tile, and
only such a one is cast a second time.
"""

import inspect
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import compat
from ..backends import select
from ..compat import fsdp
from ..compat.fsdp import ShardedParameter
from ..formats import BLOCK, E4M3, Placement
from .gathered import GatheredWeight

logger = logging.getLogger(__name__)


class _Request(NamedTuple):
    names: tuple[str, ...]
    label: str
    backend: str


def gather_in_mxfp8(
    module: nn.Module, names: Sequence[str], label: str, backend: str = "auto"
) -> None:
    """Have FSDP, if it is applied later, gather these weights of `module` as `GatheredWeight`s."""
    module.mxfp8_all_gather = _Request(tuple(names), label, backend)  # type: ignore[assignment]
    fsdp.on_groups(_attach)
    fsdp.unpack_stacks_in_one_pass()


def _attach(fsdp_group: fsdp.Group) -> None:
    if ours := list(filter(_travels_in_mxfp8, fsdp_group.parameters())):
        group = _Group(ours)
        for index, parameter in enumerate(ours):
            parameter.attach(_Hooks(group, index))


def _travels_in_mxfp8(parameter: ShardedParameter) -> bool:
    """Reads only what all ranks agree on."""
    request = getattr(parameter.module, "mxfp8_all_gather", None)
    if request is None or parameter.name not in request.names:
        return False
    columns = parameter.shape[-1] / parameter.group.size()
    if parameter.dim == len(parameter.shape) - 1 and columns % BLOCK:
        reason = f"a shard of {columns:g} columns would cut its blocks of {BLOCK}"
    elif 0 < parameter.dim < len(parameter.shape) - 2:
        reason = "its shards would take turns among its matrices"
    elif parameter.reshards_to_fewer_ranks:
        reason = "FSDP cannot reshard MXFP8 to a smaller mesh after forward"
    else:
        return True
    name = f"{request.label}.{parameter.name}".lstrip(".")
    _say_once(re.sub(r"\b\d+\b", "*", name), reason)  # one line for all layers
    return False


@cache
def _say_once(name: str, reason: str) -> None:
    logger.warning(f"FSDP gathers {name} unquantized: {reason}. Its GEMMs are still MXFP8.")


def place(
    shape: Sequence[int], dim: int, rank: int, ranks: int, values_at: int, scales_at: int
) -> Placement:
    """That of a rank's shard of a weight whose values and scales start at the given places."""
    whole, axis = [math.prod(shape[:-2]), *shape[-2:]], max(dim + 3 - len(shape), 0)
    length = -(-shape[dim] // ranks) * (whole[axis] // shape[dim])
    own, first = list(whole), [0, 0, 0]
    first[axis] = min(rank * length, whole[axis])
    own[axis] = min(length, whole[axis] - first[axis])
    down, across = whole[1] // BLOCK, whole[2] // BLOCK
    scales_at += (first[0] * down + first[1] // BLOCK) * across + first[2] // BLOCK
    return Placement(values_at, scales_at, own[0], own[1], own[2], first[1] % BLOCK, down, across)


class _Group:
    """The weights that FSDP gathers together. Every gather casts the live shards."""

    def __init__(self, parameters: list[ShardedParameter]) -> None:
        first = parameters[0]
        self.parameters, self.ranks, self.device = parameters, first.group, first.device
        self.backend = select(self.device, first.module.mxfp8_all_gather.backend)  # type: ignore[union-attr]
        self.placements, self.padded, self.scale_starts = [], [], [0]
        self.value_counts: list[int] = []
        for shape, dim in [(p.shape, p.dim) for p in parameters]:
            starts = sum(self.value_counts), self.scale_starts[-1]
            self.placements.append(place(shape, dim, self.ranks.rank(), self.ranks.size(), *starts))
            lengths = [-(-n // self.ranks.size()) if d == dim else n for d, n in enumerate(shape)]
            self.padded.append(torch.Size(lengths))
            self.value_counts.append(self.padded[-1].numel())
            tiles = shape.numel() // BLOCK**2
            self.scale_starts.append(starts[1] + tiles + -tiles % 16)  # a compiler wants alignment
        # They stay while the weights are sharded, at one byte for 1024 parameters.
        with torch.inference_mode(False):
            self.scales = torch.empty(self.scale_starts[-1], dtype=torch.uint8, device=self.device)

    def cast(self) -> None:
        """On FSDP's copy-in stream, which may run far ahead of the stream that computes."""
        shards = [
            (shard.to(self.device, non_blocking=True) if shard.is_cpu else shard, at)
            for parameter, at in zip(self.parameters, self.placements, strict=True)
            if (shard := parameter.local()).numel()
        ]
        self.new_scales = torch.zeros_like(self.scales)
        values = self.scales.new_empty(sum(self.value_counts))
        self._cast(shards, values)
        if self.ranks.size() > 1:
            dist.all_reduce(self.new_scales, dist.ReduceOp.MAX, self.ranks)
            self._cast([(shard, at) for shard, at in shards if at.cuts_tiles], values)
        self.values = list(values.split_with_sizes(self.value_counts))

    def _cast(self, shards: list[tuple[Tensor, Placement]], values: Tensor) -> None:
        for dtype in {shard.dtype for shard, _ in shards}:
            alike = [(shard, at) for shard, at in shards if shard.dtype == dtype]
            self.backend.cast_shards(alike, self.new_scales, values)

    def publish(self) -> None:
        """On the stream that computes, once it has waited for the gather."""
        if self.new_scales.is_cuda:
            self.new_scales.record_stream(torch.accelerator.current_stream())
        self.scales.data.copy_(self.new_scales)  # to autograd, a weight gathered again is unchanged

    def weight(self, index: int, gathered: Tensor, dtype: torch.dtype) -> GatheredWeight:
        shape = self.parameters[index].shape
        tiles = torch.Size([*shape[:-2], shape[-2] // BLOCK, shape[-1] // BLOCK])
        values = gathered.view(E4M3).flatten()[: shape.numel()].view(shape)
        scales = self.scales.narrow(0, self.scale_starts[index], tiles.numel()).view(tiles)
        return GatheredWeight(values, scales, dtype)


@dataclass(frozen=True)
class _Hooks:
    """FSDP takes this for a shard with all-gather hooks, and calls those of a group in order.

    They hide from dispatch modes: op-level checkpointing expects a recomputation to repeat the
    forward pass op for op, and FSDP may gather in only one of the two.
    """

    group: _Group
    place: int

    def size(self) -> torch.Size:
        return self.group.padded[self.place]

    def to(self, *_: Any, **options: Any) -> "_Hooks":
        """Under CPU offload, the group moves the shard."""
        return self

    def fsdp_pre_all_gather(
        self, mesh: Any, shape: Any, stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], None]:
        with compat.hidden_from_modes():
            if self.place == 0:
                self.group.cast()
            return (self.group.values.pop(0).view(self.size()),), None

    # FSDP inspects this before every gather, which is slow unless the answer is at hand.
    fsdp_pre_all_gather.__signature__ = inspect.signature(fsdp_pre_all_gather)  # type: ignore[attr-defined]

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor], _: None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, list[Tensor]] | None:
        """FSDP builds the weight once. From then on it frees and refills the values' storage."""
        with compat.hidden_from_modes():
            if self.place == 0:
                self.group.publish()
            return (self.group.weight(self.place, outputs[0], dtype), []) if out is None else None
