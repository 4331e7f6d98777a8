"""The GEMMs of an adapter, in Triton. low_rank_reference.py has their twins and documents them.

One side of each is the adapter's rank, so they wait for memory, and bf16 is as fast as FP8.
"""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from ..formats import MAX_EXPERTS, Routing, TiedRows
from .cuda import ceil_div
from .triton_launch import launch

_TILE_R = 64


@triton.jit
def _sources(slots, row, is_real, TOP_K: tl.constexpr):  # type: ignore[no-untyped-def]
    if slots is not None:
        row = tl.load(slots + row, is_real, other=0) // TOP_K
    return row.to(tl.int64)


@triton.jit
def _load_rows(  # type: ignore[no-untyped-def]
    values, scales, source, is_real, first, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
):
    column = first + tl.arange(0, COLUMNS)
    inside = is_real[:, None] & (column < WIDTH)[None, :]
    tile = tl.load(values + source[:, None] * WIDTH + column[None, :], inside, other=0.0)
    if scales is not None:
        block = first // 32 + tl.arange(0, COLUMNS // 32)
        at = scales + source[:, None] * (WIDTH // 32) + block[None, :]
        byte = tl.load(at, is_real[:, None] & (block < WIDTH // 32)[None, :], other=0).to(tl.int32)
        scale = tl.maximum(byte << 23, 1 << 22).to(tl.float32, bitcast=True)  # as in mx.cuh
        blocks = tile.to(tl.float32).reshape(source.shape[0], COLUMNS // 32, 32)
        tile = (blocks * scale[:, :, None]).reshape(source.shape[0], COLUMNS)
    return tile.to(tl.bfloat16)


@triton.jit
def _matmul(  # type: ignore[no-untyped-def]
    values, scales, weight, base, out, ends, slots, factor,
    E: tl.constexpr, N: tl.constexpr, C: tl.constexpr, TOP_K: tl.constexpr,
    N_STRIDE: tl.constexpr, C_STRIDE: tl.constexpr,
    TILE_E: tl.constexpr, TILE_R: tl.constexpr, TILE_N: tl.constexpr, TILE_C: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (N + TILE_N - 1) // TILE_N
    tile, left = tl.program_id(0) // across, tl.program_id(0) % across * TILE_N
    # With a spare tile for each expert, its first is start // TILE_R + expert, as in groups.cuh.
    each = tl.arange(0, TILE_E)
    each_end = tl.load(ends + each, each < E, other=0)
    expert = tl.sum(((each_end // TILE_R + each < tile) & (each < E - 1)).to(tl.int32))
    start, end = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)
    top = start + (tile - start // TILE_R - expert) * TILE_R
    if top >= end:
        return
    row, column = top + tl.arange(0, TILE_R), left + tl.arange(0, TILE_N)
    source = _sources(slots, row, row < end, TOP_K)
    weight += expert.to(tl.int64) * (N * C) + column[None, :] * N_STRIDE
    total = tl.zeros((TILE_R, TILE_N), tl.float32)
    for first in range(0, C, TILE_C):
        a = _load_rows(values, scales, source, row < end, first, C, TILE_C)
        depth = first + tl.arange(0, TILE_C)[:, None]
        b = tl.load(weight + depth * C_STRIDE, (depth < C) & (column < N)[None, :], other=0.0)
        total = tl.dot(a, b.to(tl.bfloat16), total)
    at = row.to(tl.int64)[:, None] * N + column[None, :]
    inside = (row < end)[:, None] & (column < N)[None, :]
    total *= factor
    if base is not None:
        total += tl.load(base + at, inside).to(tl.float32)
    tl.store(out + at, total, inside)


@triton.jit
def _factor_grad(  # type: ignore[no-untyped-def]
    values, scales, inner, out, ends, slots,
    C: tl.constexpr, RANK: tl.constexpr, TOP_K: tl.constexpr,
    C_STRIDE: tl.constexpr, RANK_STRIDE: tl.constexpr,
    TILE_R: tl.constexpr, TILE_C: tl.constexpr, TILE_RANK: tl.constexpr,
):  # fmt: skip
    left, first, expert = tl.program_id(0) * TILE_C, tl.program_id(1) * TILE_RANK, tl.program_id(2)
    start, end = tl.load(ends + expert - 1, expert > 0, other=0), tl.load(ends + expert)
    total = tl.zeros((TILE_C, TILE_RANK), tl.float32)
    for top in range(start, end, TILE_R):
        row = top + tl.arange(0, TILE_R)
        source = _sources(slots, row, row < end, TOP_K)
        a = _load_rows(values, scales, source, row < end, left, C, TILE_C)
        b = _load_rows(inner, None, row.to(tl.int64), row < end, first, RANK, TILE_RANK)
        total = tl.dot(a.T, b, total)
    column, rank = left + tl.arange(0, TILE_C)[:, None], first + tl.arange(0, TILE_RANK)[None, :]
    out += expert.to(tl.int64) * (C * RANK) + column * C_STRIDE + rank * RANK_STRIDE
    tl.store(out, total, (column < C) & (rank < RANK))


@cache
def _tile(size: int, most: int) -> int:
    return min(max(triton.next_power_of_2(size), 16), most)


def _operand(a: Tensor | TiedRows) -> tuple[Tensor, Tensor | None]:
    return a if isinstance(a, tuple) else (a.contiguous(), None)


def matmul(
    a_RC: Tensor | TiedRows,
    w_ENC: Tensor,
    scale: float,
    base_RN: Tensor | None,
    routing: Routing,
    out_RN: Tensor,
) -> None:
    (E, N, C), (offs_E, slot_R, _) = w_ENC.shape, routing
    tile_n = _tile(N, 128)
    tiles = _tile(E, MAX_EXPERTS), _TILE_R, tile_n, _tile(C, 128 if tile_n <= 32 else 64)
    sizes = E, N, C, routing.top_k, *w_ENC.stride()[1:], *tiles
    grid = ((out_RN.shape[0] // _TILE_R + E) * ceil_div(N, tile_n), 1, 1)
    launch(_matmul, grid, *_operand(a_RC), w_ENC, base_RN, out_RN, offs_E, slot_R, scale, *sizes)


def factor_grad(
    a_RC: Tensor | TiedRows, inner_Rr: Tensor, routing: Routing, out_ECr: Tensor
) -> None:
    (E, C, rank), (offs_E, slot_R, _) = out_ECr.shape, routing
    tile_c, tile_rank = _tile(C, 128), _tile(rank, 64)
    sizes = C, rank, routing.top_k, *out_ECr.stride()[1:], _TILE_R, tile_c, tile_rank
    grid = ceil_div(C, tile_c), ceil_div(rank, tile_rank), E
    launch(_factor_grad, grid, *_operand(a_RC), inner_Rr, out_ECr, offs_E, slot_R, *sizes)
