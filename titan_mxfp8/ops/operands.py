"""Operands that may already be MXFP8, and how they cross a `torch.library` op."""

import torch
from torch import Tensor

from ..backends.interface import MX, Routing
from ..parallel.gathered import GatheredWeight


def weight_data(weight: Tensor) -> Tensor | MX:
    """What the casts read: the tiles of a weight that FSDP gathered in MXFP8, or the weight."""
    if isinstance(weight, GatheredWeight):
        return MX(weight.tile_values, weight.tile_scales)
    return weight


def flatten(x: Tensor | MX) -> tuple[Tensor, Tensor | None]:
    """Ops take no named tuples, so an operand crosses as its data and its scales, if it has any."""
    return (x.values, x.scales) if isinstance(x, MX) else (x, None)


def unflatten(data: Tensor, scales: Tensor | None) -> Tensor | MX:
    return data if scales is None else MX(data, scales)


def one_group(rows: Tensor) -> Routing:
    return Routing(rows.new_full((1,), rows.shape[0], dtype=torch.int32))


def grad_to_add_to(weight: Tensor) -> Tensor | None:
    """The `.grad` of a leaf, when the GEMM may add to it in place of autograd."""
    if torch.compiler.is_compiling() or not weight.is_leaf:
        return None
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:  # they would not be called
        return None
    grad = weight.grad
    plain = type(grad) is Tensor and grad.dtype == torch.float32 and grad.is_contiguous()
    return grad if plain and grad is not None and grad.data_ptr() % 16 == 0 else None
