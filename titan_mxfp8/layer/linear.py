"""`linear`: the grouped product with one group. K inputs, N outputs."""

import torch
from torch import Tensor

from ..compat import arrived, may_autocast
from ..formats import Routing, TiedRows
from ..ops.library import runner
from ..ops.stages import Storage
from ..weights.projection import Projection
from .checks import (
    check_counts,
    check_devices,
    check_shape,
    check_tensor,
    check_width,
    once_for_each_kind,
)
from .options import Options
from .product import product, tied

_DEFAULTS, _ONE_MATRIX, _ONE_GROUP = Options(), Storage(stacked=False), Routing()


def result_dtype(x: Tensor) -> torch.dtype:
    """bf16 under bf16 autocast, as for `F.linear`. Otherwise that of `x`."""
    if not may_autocast() or x.is_meta or not torch.is_autocast_enabled(device := x.device.type):
        return x.dtype
    return torch.bfloat16 if torch.get_autocast_dtype(device) == torch.bfloat16 else x.dtype


def cast_input(x: Tensor, options: Options) -> TiedRows:
    """The cast that `apply_linear` would make, for an `x` that feeds several of them."""
    rows = arrived(x).detach().reshape(-1, x.shape[-1])
    return tied(runner(options.backend, rows), rows)


@once_for_each_kind
def check_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_tensor("x", x, None, mx=True)
    check_tensor("weight", weight, "NK")
    N, K = weight.shape
    check_width("the number of input features", K)
    check_width("the number of output features, which the input gradient contracts,", N)
    check_shape("x", x, (*x.shape[:-1], K), "weight")
    if bias is not None:
        check_tensor("bias", bias, "N")
        check_shape("bias", bias, (N,), "weight")
    check_counts(1, x.numel() // K)
    check_devices(x=x, weight=weight, bias=bias)


def apply_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    options: Options,
    cast: TiedRows | None = None,
) -> Tensor:
    check_linear(x, weight, bias)
    flat, dtype = x.ndim == 2, result_dtype(x)  # even a view costs a node of autograd
    rows = x if flat else x.reshape(-1, x.shape[-1])
    projection = Projection([weight], _ONE_MATRIX, options.policy)
    out = product(rows, projection, _ONE_GROUP, dtype, options.backend, cast)
    out = out if bias is None else out + bias.to(dtype)
    return out if flat else out.view(*x.shape[:-1], out.shape[1])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` with the forward GEMM and both gradient GEMMs in MXFP8.

    `x` is [..., K], `weight` is [N, K] and `bias` is [N]; K and N are multiples of 32. Tensors are
    bf16 or fp32 in any mix, and each is cast from the dtype that it has.
    """
    return apply_linear(x, weight, bias, _DEFAULTS)
