"""Exact MXFP8 on Blackwell: our casts and scale layouts, then PyTorch's block-scaled grouped GEMM.

interface.py documents each function and the shape suffixes, and blocked.cuh the scale layout.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from . import cuda
from .cuda import ceil_div, groups, matrix
from .driver import launch
from .interface import BLOCK, MX, Routing
from .layout import TILE_COLUMNS, TILE_ROWS, blocked_shape
from .panels import PANEL

quantize, quantize_into, dequantize = cuda.quantize, cuda.quantize_into, cuda.dequantize
quantize_weight, route, check_offsets = cuda.quantize_weight, cuda.route, cuda.check_offsets
combine = cuda.combine
rows = partial(cuda.rows, tie=False)
weight = partial(cuda.weight, tie=False)
swiglu = partial(cuda.swiglu, tie=False)
swiglu_backward = partial(cuda.swiglu_backward, tie=False)

MAX_GROUPS = 1024  # PyTorch prepares each group in one thread of a single block


def blocked(scales: Tensor, offs: Tensor | None, along_k: bool, *, tiles: bool = False) -> Tensor:
    """`blocked_scales`. With `tiles` they are a weight's, and each serves 32 rows."""
    *batch, height, columns = scales.shape
    height *= BLOCK if tiles else 1
    out = scales.new_empty(blocked_shape((*batch, height, columns), offs, along_k))
    if not out.numel():
        return out
    matrices, flat = batch[0] if batch else 1, scales.flatten(0, -2)
    flat = flat if flat.stride(1) == 1 else flat.contiguous()
    pieces = (None, matrices, height) if offs is None else groups(offs)
    column_tiles = ceil_div(columns, TILE_COLUMNS) + (pieces[1] if along_k else 0)
    tile_count = out.numel() // (TILE_ROWS * TILE_COLUMNS)
    launch(
        "blocked_scales",
        (along_k,),
        *(flat, flat.stride(0), 5 if tiles else 0, pieces, matrices * height, columns),
        *(out, tile_count // column_tiles, column_tiles),
        device=out.device,
        blocks=ceil_div(tile_count, 32),
    )
    return out


def _transpose(x: MX, routing: Routing, gather: bool) -> tuple[MX, Tensor]:
    """[width, padded rows] with blocked scales, and where each padded group ends."""
    (R, width), offs_E = x.values.shape, routing.offs_E
    slot_R = routing.slot_R if gather else None
    R = R if slot_R is None else len(slot_R)
    panels = R // PANEL + len(offs_E)
    scales = x.scales.new_empty(blocked_shape((width, panels * TILE_COLUMNS), None, False))
    out, padded_E = MX(x.values.new_empty(width, panels * PANEL), scales), torch.empty_like(offs_E)
    launch(
        "blocked_transpose",
        (),
        *(matrix(x), groups(offs_E), slot_R, routing.top_k, R, width),
        *(*out, padded_E, panels),
        device=scales.device,
        blocks=panels * ceil_div(width, 512),
    )
    return out, padded_E


def _gemm(a: MX, b: MX, offs_E: Tensor) -> Tensor:
    """Each group's a @ b.mT in bf16, from contiguous values and blocked scales."""
    if len(offs_E) > MAX_GROUPS:
        raise ValueError(
            f"Blackwell's grouped GEMM takes at most {MAX_GROUPS} experts on one GPU, but there "
            f"are {len(offs_E)}. Spread them over more GPUs with expert parallelism."
        )
    a_scales, b_scales = (x.scales.view(torch.float8_e8m0fnu) for x in (a, b))
    return torch._scaled_grouped_mm(
        a.values, b.values.mT, a_scales, b_scales, offs=offs_E, out_dtype=torch.bfloat16
    )


def matmul(
    a_RC: MX,
    w_ENC: MX,
    routing: Routing,
    dtype: torch.dtype,
    *,
    gather: bool = False,
    scatter: bool = False,
) -> Tensor:
    if gather and routing.slot_R is not None:
        tokens_TC, shape = a_RC, (len(routing.slot_R), a_RC.values.shape[1])
        a_RC = MX.empty(shape, a_RC.values.device)
        quantize_into(tokens_TC, routing.row_TK, a_RC)
    values, offs_E = a_RC.values, routing.offs_E
    R, (E, N, _) = len(values), w_ENC.values.shape
    if not R:
        return values.new_empty(0, N, dtype=dtype)
    if R < E:  # the GEMM does nothing at all when there are fewer rows than groups
        values = F.pad(values.view(torch.uint8), (0, 0, 0, E - R)).view(values.dtype)
    a = MX(values, blocked(a_RC.scales, offs_E, along_k=False))
    b = MX(w_ENC.values, blocked(w_ENC.scales, None, along_k=False, tiles=True))
    out_RN = _gemm(a, b, offs_E)
    launch("clear_tail", (), out_RN, groups(offs_E), R, N // 8, device=values.device, blocks=512)
    if scatter and routing.row_TK is not None:
        return combine(out_RN, routing.row_TK, dtype)
    return out_RN[:R].to(dtype, copy=True) if R < E else out_RN.to(dtype)


def weight_grad(
    a_TN: MX,
    b_RC: MX,
    routing: Routing,
    outs: Sequence[Tensor],
    *,
    flip: bool = False,
    accumulate: bool = False,
) -> None:
    (a, padded_E), (b, _) = _transpose(a_TN, routing, True), _transpose(b_RC, routing, False)
    joined = _gemm(b, a, padded_E) if flip else _gemm(a, b, padded_E)
    for out, grad in zip(outs, joined.unflatten(1, (-1, len(outs), BLOCK)).unbind(2), strict=True):
        target = out.unflatten(1, (-1, BLOCK))
        (target.add_ if accumulate else target.copy_)(grad)
