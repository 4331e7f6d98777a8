"""`grouped_mm`, and the product that `linear` shares with it.

M rows, E groups, K the contraction, N the output width.
"""

from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..backends import select
from ..backends.interface import MX, Routing
from .cast import from_mx_tensor
from .checks import check_counts, check_devices, check_shape, check_tensor, check_width
from .experts import Options
from .library import operator
from .operands import flatten, one_group, unflatten, weight_data


def _routing(offs_E: Tensor | None, rows: Tensor) -> Routing:
    return one_group(rows) if offs_E is None else Routing(offs_E)


@operator("cast_rows", lambda a, backend_choice: tuple(MX.empty(a.shape, a.device)))
def cast_rows(a: Tensor, backend_choice: str) -> tuple[Tensor, Tensor]:
    """The left operand's cast as an op of its own, so that several products can share it."""
    values, scales = select(a.device, backend_choice).rows(a)
    return values, scales


def _fake_forward(  # type: ignore[no-untyped-def]
    a, a_scales, w, w_scales, offs, flipped, dtype, keep_weight, backend_choice, a_is_ready
):
    E, K, N = (w if flipped else w.mT).shape
    return [
        a.new_empty((a.shape[0], N), dtype=dtype),
        *(MX.empty((E, K, N), w.device, tiles=True) if keep_weight else ()),
        *(() if a_is_ready else MX.empty(a.shape, a.device)),
    ]


@operator("grouped_mm", _fake_forward)
def _forward(
    a: Tensor,
    a_scales: Tensor | None,
    w: Tensor,
    w_scales: Tensor | None,
    offs: Tensor | None,
    flipped: bool,
    dtype: torch.dtype,
    keep_weight: bool,
    backend_choice: str,
    a_is_ready: bool,
) -> list[Tensor]:
    """Returns the product, the input gradient's weight if it is kept, and any cast of `a`."""
    backend = select(a.device, backend_choice)
    if offs is not None:
        backend.check_offsets(offs, a.shape[0])
    rows = unflatten(a, a_scales)
    if not (a_is_ready and isinstance(rows, MX)):
        rows = backend.rows(rows)
    forms = {"plain": keep_weight or not flipped, "transposed": keep_weight or flipped}
    weight, *kept = backend.weight([unflatten(w, w_scales)], **forms)[:: -1 if flipped else 1]
    out = backend.matmul(rows, weight, _routing(offs, a), dtype)
    return [out, *chain(*kept), *(() if a_is_ready else rows)]


def _stored(w: Tensor, flipped: bool, is_ready: bool) -> Tensor:
    """Shaped as the weight is. The operand that was kept for the input gradient is [E, K, N]."""
    return w.mT if is_ready and not flipped else w


def _empty_grad(like: Tensor, dtype: torch.dtype | None) -> Tensor:
    return like.new_empty(like.shape if dtype else 0, dtype=dtype or torch.float32)


def _fake_backward(  # type: ignore[no-untyped-def]
    grad, grad_scales, a, a_scales, w, w_scales, a_dtype, w_dtype, offs, flipped, choice, ready
):
    return _empty_grad(a, a_dtype), _empty_grad(_stored(w, flipped, ready), w_dtype)


@operator("grouped_mm_backward", _fake_backward)
def _backward(
    grad: Tensor,
    grad_scales: Tensor | None,
    a: Tensor,
    a_scales: Tensor,
    w: Tensor,
    w_scales: Tensor | None,
    a_dtype: torch.dtype | None,
    w_dtype: torch.dtype | None,
    offs: Tensor | None,
    flipped: bool,
    backend_choice: str,
    w_is_ready: bool,
) -> tuple[Tensor, Tensor]:
    """A dtype of None skips that gradient, and an empty tensor stands for it."""
    backend, routing = select(grad.device, backend_choice), _routing(offs, a)
    rows = backend.rows(unflatten(grad, grad_scales))
    grad_w = _empty_grad(_stored(w, flipped, w_is_ready), w_dtype)
    if a_dtype:
        weight = unflatten(w, w_scales)
        if not (w_is_ready and isinstance(weight, MX)):
            (weight,) = backend.weight([weight], plain=flipped, transposed=not flipped)
        grad_a = backend.matmul(rows, weight, routing, a_dtype)
    else:
        grad_a = _empty_grad(a, None)
    if w_dtype:
        backend.weight_grad(rows, MX(a, a_scales), routing, [grad_w], flip=flipped)
    return grad_a, grad_w


class Product(torch.autograd.Function):
    """Each group's a @ w.mT, or a @ w if `flipped`. The cast is `cast_rows(a)`, or Nones."""

    @staticmethod
    def forward(
        ctx: Any,
        a_MK: Tensor,
        w: Tensor,
        offs_E: Tensor | None,
        flipped: bool,
        dtype: torch.dtype,
        options: Options,
        cast_values: Any,
        cast_scales: Any,
    ) -> Tensor:
        cast = cast_values, cast_scales
        ready, keep = cast[0] is not None, options.keep_weights
        a = MX(*cast) if ready else from_mx_tensor(a_MK)
        operands = *flatten(a), *flatten(weight_data(w))
        out_MN, *casts = _forward(*operands, offs_E, flipped, dtype, keep, options.backend, ready)
        rows = cast if ready else casts[-2:]
        ctx.save_for_backward(offs_E, *rows, *(casts[:2] if keep else [w]))
        ctx.flipped, ctx.options, ctx.a_dtype, ctx.w_dtype = flipped, options, a_MK.dtype, w.dtype
        return out_MN

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_MN: Tensor) -> tuple[Tensor | None, ...]:
        needs_a, needs_w = ctx.needs_input_grad[:2]
        offs_E, a, a_scales, *w = ctx.saved_tensors
        kept = ctx.options.keep_weights
        grad_a, grad_w = _backward(
            *flatten(from_mx_tensor(grad_MN)),
            a,
            a_scales,
            *(w if kept else flatten(weight_data(w[0]))),
            ctx.a_dtype if needs_a else None,
            ctx.w_dtype if needs_w else None,
            offs_E,
            ctx.flipped,
            ctx.options.backend,
            kept,
        )
        return grad_a if needs_a else None, grad_w if needs_w else None, *[None] * 6


def grouped_mm(a: Tensor, b: Tensor, offs: Tensor) -> Tensor:
    """`torch._grouped_mm` with the forward GEMM and both gradient GEMMs in MXFP8.

    `a` is [M, K], a tensor or an `MXTensor`; `b` is [E, K, N]; `offs` holds the E group ends as
    int32. Groups may have any size. Rows past the last one give zeros. Returns `a`'s dtype.
    """
    check_tensor("a", a, "MK", mx=True)
    check_tensor("b", b, "EKN")
    check_tensor("offs", offs, "E", (torch.int32,))
    check_devices(a=a, b=b, offs=offs)
    check_shape("b", b, (offs.shape[0], a.shape[1], b.shape[2]), "offs and a")
    check_width("K, the width of a,", a.shape[1])
    check_width("N, the last axis of b and the contraction of the input gradient,", b.shape[2])
    check_counts(b.shape[0], a.shape[0])
    # Tiles serve both directions, so cast `b` the way it lies in memory, never through a copy.
    flipped = b.stride(2) == 1
    w = b if flipped else b.mT
    options = Options().for_grad_mode()
    return Product.apply(a, w, offs.contiguous(), flipped, a.dtype, options, None, None)
