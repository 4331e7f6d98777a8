"""FSDP's all-gather in MXFP8: each rank casts its own shard to tiles, and the tiles travel.

FSDP looks for its all-gather hooks on the shard, which usually makes the parameter a tensor
subclass, and with it everything that the optimizer and the checkpoints touch. Here only FSDP
sees the subclass: it is a view, made each time FSDP asks for the shard.
"""

import logging
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from ..backends import select
from ..backends.interface import BLOCK, MX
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
    _show_hooks_to_fsdp()


@cache
def _show_hooks_to_fsdp() -> None:
    plain_shard = FSDPParam._sharded_local_tensor.fget  # type: ignore[attr-defined]

    def shard(param: Any) -> Tensor:
        if not hasattr(param, "travels_in_mxfp8"):
            param.travels_in_mxfp8 = _travels_in_mxfp8(param)
        local = plain_shard(param)
        return local.as_subclass(Shard) if param.travels_in_mxfp8 else local

    FSDPParam._sharded_local_tensor = property(shard)  # type: ignore[assignment, method-assign]


def _travels_in_mxfp8(param: FSDPParam) -> bool:
    """Reads only what all ranks agree on."""
    owner = param._module_info
    request = getattr(owner.module, "mxfp8_all_gather", None)
    if request is None or owner.param_name not in request.names:
        return False
    if param.mesh_info.shard_mesh_dim is None:  # replicated, so there is nothing to gather
        return False
    rows, columns = param.padded_sharded_param_size[-2:]
    if rows % BLOCK or columns % BLOCK:
        reason = f"a shard of {rows} x {columns} would cut its {BLOCK} x {BLOCK} tiles"
    elif param.post_forward_mesh_info not in (None, param.mesh_info):
        reason = "FSDP cannot reshard MXFP8 to a smaller mesh after forward"
    else:
        return True
    name = f"{request.label}.{owner.param_name}".lstrip(".")
    _say_once(re.sub(r"\b\d+\b", "*", name), reason)  # one line for all layers
    return False


@cache
def _say_once(name: str, reason: str) -> None:
    logger.warning(f"FSDP gathers {name} unquantized: {reason}. Its GEMMs are still MXFP8.")


class _Scales(NamedTuple):
    """Every rank's scales, which may still be in flight."""

    by_rank: Tensor
    shard_dim: int
    whole_shape: torch.Size  # of the weight, without FSDP's padding
    work: dist.Work | None


def cast_shard(shard: Tensor, backend: str) -> MX:
    """The tiles of a matrix, or of a stack of them."""
    stack = shard.view(-1, *shard.shape[-2:])
    tiles = select(shard.device, backend).quantize_weight(stack)
    return tiles if shard.ndim == 3 else MX(tiles.values[0], tiles.scales[0])


class Shard(Tensor):
    """A rank's part of a weight, with the hooks that FSDP calls around its all-gather.

    They hide from dispatch modes: op-level checkpointing expects a recomputation to repeat the
    forward pass op for op, and FSDP may gather in only one of the two.
    """

    @torch.no_grad()
    @_disable_current_modes()
    def fsdp_pre_all_gather(
        self, mesh: DeviceMesh, shape: torch.Size, stride: Any, module: Any, policy: Any
    ) -> tuple[tuple[Tensor], _Scales]:
        shard, ranks = self.as_subclass(Tensor), mesh.size()
        dim = next((d for d in range(1, len(shape)) if shard.shape[d] != shape[d]), 0)
        if missing := -(-shape[dim] // ranks) - shard.shape[dim]:  # only ever along axis 0
            shard = F.pad(shard, (0, 0) * (shard.ndim - 1) + (0, missing))
        values, scales = cast_shard(shard, module.mxfp8_all_gather.backend)
        # FSDP can carry a second tensor only for even shards along axis 0, on two ranks or more.
        by_rank, work = scales.flatten().repeat(ranks), None
        if ranks > 1:
            # In place: a separate input would return to this stream's pool at `wait`, and the next
            # layer's cast could overwrite it before the collective has read it.
            own = by_rank.chunk(ranks)[mesh.get_local_rank()]
            work = dist.all_gather_into_tensor(by_rank, own, mesh.get_group(), async_op=True)
        return (values.view(torch.uint8),), _Scales(
            by_rank.view(ranks, *scales.shape), dim, shape, work
        )

    @torch.no_grad()
    @_disable_current_modes()
    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor], scales: _Scales, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, list[Tensor]] | None:
        """FSDP builds the weight once. From then on it frees and refills the same storages."""
        by_rank, dim, shape, work = scales
        if work is not None:
            work.wait()
        if by_rank.is_cuda:  # it was made on FSDP's copy-in stream, which runs ahead of this one
            by_rank.record_stream(torch.cuda.current_stream())
        whole = by_rank.movedim(0, dim).flatten(dim, dim + 1)
        whole = whole[: shape[0] if len(shape) == 3 else shape[0] // BLOCK]
        if out is None:
            values = outputs[0].view(torch.float8_e4m3fn).flatten()[: shape.numel()].view(shape)
            weight = GatheredWeight(
                values, whole.clone(memory_format=torch.contiguous_format), dtype
            )
            return weight, [weight.tile_scales]
        held: Any = out._local_tensor if isinstance(out, DTensor) else out
        held.tile_scales.data.copy_(whole)  # to autograd, a weight gathered again is unchanged
        return None
