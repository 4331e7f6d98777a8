"""`grouped_mm`. M rows, E groups, K the contraction, N the output width."""

import torch
from torch import Tensor

from ..formats import Routing
from ..ops.stages import Storage
from ..weights.projection import Policy, Projection
from .checks import (
    check_counts,
    check_devices,
    check_shape,
    check_tensor,
    check_width,
    once_for_each_kind,
)
from .product import product

_PLAIN, _FLIPPED, _POLICY = Storage(), Storage(flipped=True), Policy()


@once_for_each_kind
def _check(a: Tensor, b: Tensor, offs: Tensor) -> None:
    check_tensor("a", a, "MK", mx=True)
    check_tensor("b", b, "EKN")
    check_tensor("offs", offs, "E", (torch.int32,))
    check_devices(a=a, b=b, offs=offs)
    (M, K), (E, _, N) = a.shape, b.shape
    check_shape("b", b, (offs.shape[0], K, N), "offs and a")
    check_width("K, the width of a,", K)
    check_width("N, the last axis of b and the contraction of the input gradient,", N)
    check_counts(E, M)


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """`torch._grouped_mm` with the forward GEMM and both gradient GEMMs in MXFP8.

    `a` is [M, K], a tensor or an `MXTensor`; `b` is [E, K, N]; `offs` holds the E group ends as
    int32. Groups may have any size. Rows past the last one give zeros. Returns `a`'s dtype.
    """
    _check(a, b, offs)
    # Tiles serve both directions, so cast `b` the way it lies in memory, never through a copy.
    flipped = b.stride()[2] == 1
    projection = Projection([b], _FLIPPED if flipped else _PLAIN, _POLICY)
    routing = Routing(offs.contiguous())
    return product(a, projection, routing, a.dtype, "auto", transposed=not flipped)
