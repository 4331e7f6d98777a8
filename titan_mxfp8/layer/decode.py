"""A few tokens meet a few experts, so only those are cast. Nothing is kept, so nothing is stale.

T tokens, K experts per token, R = T * K slots.
"""

from typing import Any

import torch
from torch import Tensor

from ..formats import E4M3
from ..weights.gathered import GatheredWeight
from .experts import Weights


def is_decoding(ids_TK: Tensor, weights: Weights) -> bool:
    """Copying an expert and casting the copy moves about twice the bytes that a cast does."""
    return not torch.is_grad_enabled() and 0 < 2 * ids_TK.numel() <= weights.down.shape[0]


def _chosen(stack: Tensor, ids_R: Tensor) -> Tensor:
    if not isinstance(stack, GatheredWeight):
        return stack.index_select(0, ids_R)
    values = stack.tile_values.view(torch.uint8).index_select(0, ids_R).view(E4M3)
    return GatheredWeight(values, stack.tile_scales.index_select(0, ids_R), stack.dtype)


def chosen(record: Any, ids_TK: Tensor) -> Any:
    """`Weights` or an `Adapter` with one expert for each slot. It needs no host sync."""
    ids_R = ids_TK.flatten()
    return type(record)(*[_chosen(x, ids_R) if isinstance(x, Tensor) else x for x in record])


def own_ids(ids_TK: Tensor) -> Tensor:
    """Those of the `chosen` experts."""
    return torch.arange(ids_TK.numel(), device=ids_TK.device).view(ids_TK.shape)
