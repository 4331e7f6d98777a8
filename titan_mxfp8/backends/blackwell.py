"""Exact MXFP8 on Blackwell: our casts and scale layouts, then PyTorch's block-scaled grouped GEMM.

interface.py documents each function and the shape suffixes, and blocked.cuh the scale layout.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..formats import BLOCK, PANEL, Panels, Routing, Rows, TiedRows, TiedTiles, empty_rows
from . import cuda, cuda_peers, cuda_routing, reference, structs
from .cuda import address, ceil_div, groups, matrix
from .driver import launch
from .layout import TILE_COLUMNS, TILE_ROWS, blocked_shape

quantize, dequantize, quantize_weight = cuda.quantize, cuda.dequantize, cuda.quantize_weight
cast_shards, combine, output_bias_grads = cuda.cast_shards, cuda.combine, cuda.output_bias_grads
fetch_rows, fetch_sums = cuda_peers.fetch_rows, cuda_peers.fetch_sums
route, check_offsets = cuda_routing.route, cuda_routing.check_offsets
destinations, write_choices = cuda_routing.destinations, cuda_routing.write_choices
quantize_into, rows = partial(cuda.quantize_into, tie=False), partial(cuda.rows, tie=False)
weight, activate = partial(cuda.weight, tie=False), partial(cuda.activate, tie=False)
activate_backward = partial(cuda.activate_backward, tie=False)
panels = reference.panels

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
    pieces = structs.Groups(None, matrices, height) if offs is None else groups(offs, height)
    column_tiles = ceil_div(columns, TILE_COLUMNS) + (pieces.count if along_k else 0)
    tile_count = out.numel() // (TILE_ROWS * TILE_COLUMNS)
    arguments = structs.blocked_scales(
        input=flat.data_ptr(),
        stride=flat.stride(0),
        shift=5 if tiles else 0,
        groups=pieces,
        rows=matrices * height,
        columns=columns,
        out=out.data_ptr(),
        row_tiles=tile_count // column_tiles,
        column_tiles=column_tiles,
    )
    launch(arguments, (along_k,), out.device, ceil_div(tile_count, 32))
    return out


def _transpose(x: TiedRows | Panels, routing: Routing, gather: bool) -> tuple[Rows, Tensor]:
    """[width, padded rows] with blocked scales, and where each padded group ends."""
    (R, width), slot_R = x.values.shape, routing.slot_R if gather else None
    R = R if slot_R is None else len(slot_R)
    count = R // PANEL + routing.experts
    scales = x.scales.new_empty(blocked_shape((width, count * TILE_COLUMNS), None, False))
    values = x.values.new_empty(width, count * PANEL)
    padded_E = scales.new_empty(routing.experts, dtype=torch.int32)
    arguments = structs.blocked_transpose(
        input=matrix(x),
        groups=groups(routing.offs_E, R),
        slot_of=address(slot_R),
        top_k=routing.top_k,
        rows=R,
        width=width,
        out_values=values.data_ptr(),
        out_scales=scales.data_ptr(),
        padded_ends=padded_E.data_ptr(),
        panels=count,
    )
    launch(arguments, (), scales.device, count * ceil_div(width, 512))
    return Rows(values, scales), padded_E


def _gemm(a: Rows, b: Rows, offs_E: Tensor) -> Tensor:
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
    a_RC: TiedRows,
    w_ENC: TiedTiles,
    routing: Routing,
    dtype: torch.dtype,
    *,
    gather: bool = False,
    scatter: bool = False,
) -> Tensor:
    if gather and routing.slot_R is not None:
        tokens_TC, shape = a_RC, (len(routing.slot_R), a_RC.values.shape[1])
        a_RC = TiedRows(*empty_rows(*shape, a_RC.values.device))
        quantize_into(tokens_TC, routing.row_TK, a_RC)
    values, offs_E = a_RC.values, routing.offs_E
    R, N = len(values), w_ENC.values.shape[1]
    if not R:
        return values.new_empty(0, N, dtype=dtype)
    if offs_E is None:
        offs_E = values.new_full((1,), R, dtype=torch.int32)
    a = Rows(values, blocked(a_RC.scales, offs_E, along_k=False))
    b = Rows(w_ENC.values, blocked(w_ENC.scales, None, along_k=False, tiles=True))
    out_RN = _gemm(a, b, offs_E)
    tail = structs.clear_tail(
        out=out_RN.data_ptr(), groups=groups(offs_E, R), rows=R, vectors=N // 8
    )
    launch(tail, (), values.device, 512)
    if scatter and routing.row_TK is not None:
        return combine(out_RN, routing, dtype)
    return out_RN.to(dtype)


def weight_grad(
    a_TN: TiedRows,
    b_RC: Panels,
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
