"""MXFP8 on Hopper's FP8 tensor cores, which know no block scales.

Scales are tied over each run of 512 values along the contraction, so the GEMM multiplies plain FP8
and applies them once a run. interface.py documents each function and the shape suffixes.
"""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from . import cuda
from .cuda import (
    Panels,
    ceil_div,
    combine,
    groups,
    matrix,
    quantize,
    quantize_into,
    quantize_weight,
    route,
)
from .driver import launch, tensor_map
from .interface import BLOCK, MX, Routing

__all__ = ["combine", "quantize", "quantize_into", "quantize_weight", "route"]
rows = partial(cuda.rows, tie=True)
weight = partial(cuda.weight, tie=True)
swiglu = partial(cuda.swiglu, tie=True)
swiglu_backward = partial(cuda.swiglu_backward, tie=True)

TILE_M, TILE_N = 128, 192
WARP_ROWS = 16
CLIP = 2**30
SHARED_MEMORY = 227 * 1024


def _transpose(x_RC: MX, partner: MX, routing: Routing) -> Panels:
    R, C = x_RC.values.shape
    (out,) = Panels.for_rows(R, [C], routing)
    launch(
        "transpose",
        (),
        *(matrix(x_RC), matrix(partner), groups(routing.offs_E), routing.slot_R, routing.top_k),
        *(matrix(out), out.tokens, C),
        device=out.values.device,
        blocks=out.scales.shape[0] * ceil_div(C, 128),
    )
    return out


def _rows_map(x: Tensor, box_rows: int) -> tuple[int, ...]:
    """A map whose boxes can be cut at any row; see `clipped` in gemm_producer.cuh."""
    (height, width), size = x.shape, x.itemsize
    sizes, line = (width, CLIP, CLIP + 1, height + 1), width * size
    strides = line, 2**64 // CLIP - line, line
    return tensor_map(x.device, x.data_ptr(), size, sizes, strides, (box_rows, 1))


def _right_map(values: Tensor) -> tuple[int, ...]:
    """For weights or panels. Reads past an edge give zeros."""
    count, height, width = values.shape
    sizes, strides = (width, height, count, 1), (width, width * height, width)
    return tensor_map(values.device, values.data_ptr(), 1, sizes, strides, (TILE_N // 2, 1))


def _grad_map(out: Tensor, flip: bool) -> tuple[int, ...]:
    """The experts' rows as one matrix, with the boxes that gemm_writer.cuh stores."""
    (E, N, C), size = out.shape, out.itemsize
    height, line = (E - 1) * (out.stride(0) // C) + N, C * size
    if flip:
        layout = (C, height, 1, 1), (line, line, line), (BLOCK, 1)
    else:
        layout = (C, 8, height, 1), (2 * line, line, line), (8, 2)
    return tensor_map(out.device, out.data_ptr(), size, *layout)


@cache
def _resident_blocks(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count // 2 * 2


def _gemm(
    mode: str,
    sources: Tensor | None,
    a: MX,
    b: MX,
    routing: Routing,
    mnk: tuple[int, int, int],
    out: Tensor,
    out_maps: list[tuple[int, ...]],
    accumulate: bool = False,
) -> None:
    """gemm_tiles.cuh describes the modes and the `Problem` struct."""
    gather = sources is not None and mode != "SCATTER"
    problem = (*groups(routing.offs_E), *mnk, *matrix(a), *matrix(b), sources, routing.top_k)
    launch(
        "grouped_gemm",
        (mode, gather, out.dtype),
        *(_rows_map(a.values, TILE_M), _right_map(b.values), out_maps[0] + out_maps[-1]),
        (*problem, out, len(out_maps), out.stride(0) // out.shape[-1], accumulate),
        device=out.device,
        blocks=_resident_blocks(out.device),
        threads=512 if gather else 384,
        shared=SHARED_MEMORY,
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
    slot_R, (R, C), N = routing.slot_R if gather else None, a_RC.values.shape, w_ENC.values.shape[1]
    R = R if slot_R is None else slot_R.shape[0]
    out_RN = a_RC.values.new_empty(R, N, dtype=dtype)
    if R:
        mode, maps = "SCATTER" if scatter else "ROWS", [_rows_map(out_RN, WARP_ROWS)]
        _gemm(
            mode,
            routing.slot_R if scatter else slot_R,
            a_RC,
            w_ENC,
            routing,
            (R, N, C),
            out_RN,
            maps,
        )
    return out_RN


def weight_grad(
    a_TN: MX,
    b_RC: MX,
    routing: Routing,
    outs: Sequence[Tensor],
    *,
    flip: bool = False,
    accumulate: bool = False,
) -> None:
    if not a_TN.values.shape[0]:  # TMA has no map for an empty tensor
        for out in () if accumulate else outs:
            out.zero_()
        return
    b = b_RC if isinstance(b_RC, Panels) else _transpose(b_RC, a_TN, routing)
    mode, maps = "FLIPPED_GRAD" if flip else "GRAD", [_grad_map(out, flip) for out in outs]
    mnk = a_TN.values.shape[1], b.values.shape[1], 0
    _gemm(mode, b.tokens, a_TN, b, routing, mnk, outs[0], maps, accumulate)
