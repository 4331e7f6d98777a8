"""`grouped_mm`. M rows, E groups, K the contraction, N the output width."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..backends import select
from ..backends.interface import MX, Routing
from .cast import from_mx_tensor
from .checks import check_counts, check_devices, check_shape, check_tensor, check_width
from .operands import flatten, unflatten


def _check_offsets(offs_E: Tensor, rows: int) -> None:
    rule = "offs must rise from 0 to at most the row count"
    bounds = torch.nn.functional.pad(offs_E, (1, 1))
    bounds[-1:].fill_(rows)
    in_order = (bounds[1:] >= bounds[:-1]).all()
    if offs_E.is_cuda:
        torch._assert_async(in_order, rule)
    elif not in_order:
        raise ValueError(f"{rule}, {rows}, but it is {offs_E.tolist()}")


def _as_stored(b_EKN: Tensor) -> tuple[Tensor, bool]:
    """Tiles serve both directions, so cast `b` the way it lies in memory, never through a copy."""
    return (b_EKN, True) if b_EKN.stride(2) == 1 else (b_EKN.mT, False)


@torch.library.custom_op("titan_mxfp8::grouped_mm", mutates_args=())
def _forward(
    a: Tensor, a_scales: Tensor | None, w: Tensor, offs: Tensor, flipped: bool, dtype: torch.dtype
) -> list[Tensor]:
    backend = select(a.device)
    _check_offsets(offs, len(a))
    rows, weight = backend.rows(unflatten(a, a_scales), Routing(offs)), backend.weight([w])
    out = backend.matmul(rows, weight, offs, dtype, transposed=flipped)
    return [out, *weight, *(rows if a_scales is None else ())]


@_forward.register_fake
def _(
    a: Tensor, a_scales: Tensor | None, w: Tensor, offs: Tensor, flipped: bool, dtype: torch.dtype
) -> list[Tensor]:
    out = a.new_empty((a.shape[0], w.shape[2 if flipped else 1]), dtype=dtype)
    rows = MX.empty(a.shape, a.device) if a_scales is None else ()
    return [out, *MX.empty(w.shape, w.device, tiles=True), *rows]


def _empty_grads(
    saved: list[Tensor], a_dtype: torch.dtype | None, w_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    _, w, _, a, _ = saved
    return (
        a.new_empty(a.shape if a_dtype else 0, dtype=a_dtype),
        w.new_empty(w.shape if w_dtype else 0, dtype=w_dtype),
    )


@torch.library.custom_op("titan_mxfp8::grouped_mm_backward", mutates_args=())
def _backward(
    grad: Tensor,
    grad_scales: Tensor | None,
    saved: list[Tensor],
    flipped: bool,
    a_dtype: torch.dtype | None,
    w_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """A dtype of None skips that gradient."""
    backend = select(grad.device)
    routing, weight, a = Routing(saved[0]), MX(*saved[1:3]), MX(*saved[3:])
    rows = backend.rows(unflatten(grad, grad_scales), routing)
    grad_a, grad_w = _empty_grads(saved, None, w_dtype)
    if a_dtype:
        grad_a = backend.matmul(rows, weight, routing.offs_E, a_dtype, transposed=not flipped)
    if w_dtype:
        left, right = (a, rows) if flipped else (rows, a)
        backend.weight_grad(left, right, routing, [grad_w])
    return grad_a, grad_w


_backward.register_fake(
    lambda grad, grad_scales, saved, flipped, *dtypes: _empty_grads(saved, *dtypes)
)


class _GroupedMM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a_MK: Tensor, b_EKN: Tensor, offs_E: Tensor) -> Tensor:
        a, (w, ctx.flipped) = from_mx_tensor(a_MK), _as_stored(b_EKN)
        out_MN, *casts = _forward(*flatten(a), w, offs_E, ctx.flipped, a_MK.dtype)
        ctx.save_for_backward(offs_E, *casts, *(a if isinstance(a, MX) else ()))
        ctx.a_dtype, ctx.b_dtype = a_MK.dtype, b_EKN.dtype
        return out_MN

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_MN: Tensor) -> tuple[Tensor | None, ...]:
        needs_a, needs_b, _ = ctx.needs_input_grad
        grad_a, grad_w = _backward(
            *flatten(from_mx_tensor(grad_MN)),
            list(ctx.saved_tensors),
            ctx.flipped,
            ctx.a_dtype if needs_a else None,
            ctx.b_dtype if needs_b else None,
        )
        grad_b = (grad_w if ctx.flipped else grad_w.mT) if needs_b else None
        return grad_a if needs_a else None, grad_b, None


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """`torch._grouped_mm` with the forward GEMM and both gradient GEMMs in MXFP8.

    `a` is [M, K], a tensor or an `MXTensor`; `b` is [E, K, N]; `offs` holds the E group ends as
    int32. Groups may have any size. Rows past the last one give zeros. Returns `a`'s dtype.
    """
    check_tensor("a", a, "MK")
    check_tensor("b", b, "EKN")
    check_tensor("offs", offs, "E", (torch.int32,))
    check_devices(a=a, b=b, offs=offs)
    check_shape("b", b, (offs.shape[0], a.shape[1], b.shape[2]), "offs and a")
    check_width("K, the width of a,", a.shape[1])
    check_width("N, the last axis of b and the contraction of the input gradient,", b.shape[2])
    check_counts(b.shape[0], a.shape[0])
    return _GroupedMM.apply(a, b, offs.contiguous())
