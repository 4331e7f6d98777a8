"""MXFP8 on Hopper's FP8 tensor cores, which know no block scales.

Scales are tied over each run of 512 values along the contraction, so the GEMM multiplies plain FP8
and applies them once a run. `rows` ties whole rows, so that a weight gradient can take them as they
are. interface.py documents each function and the shape suffixes.
"""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from . import cuda
from .cuda import ceil_div, groups, matrix
from .driver import Layout, launch, tensor_map
from .interface import BLOCK, MX, Routing
from .panels import Panels, empty_panels

quantize, quantize_into, dequantize = cuda.quantize, cuda.quantize_into, cuda.dequantize
quantize_weight, route, check_offsets = cuda.quantize_weight, cuda.route, cuda.check_offsets
combine = cuda.combine
rows = partial(cuda.rows, tie=True)
weight = partial(cuda.weight, tie=True)
swiglu = partial(cuda.swiglu, tie=True)
swiglu_backward = partial(cuda.swiglu_backward, tie=True)

TILE_M, TILE_N = 128, 192
WARP_ROWS = 16
CLIP = 2**30
SHARED_MEMORY = 227 * 1024
NO_MAP = bytes(128)  # TMA neither gathers nor scatters


def _transpose(x_RC: MX, partner: MX, routing: Routing) -> Panels:
    R, C = x_RC.values.shape
    (out,) = empty_panels(R, [C], routing)
    launch(
        "transpose",
        (),
        *(matrix(x_RC), matrix(partner), groups(routing.offs_E), routing.slot_R, routing.top_k),
        *(matrix(out), out.tokens, C),
        device=out.values.device,
        blocks=out.scales.shape[0] * ceil_div(C, 128),
    )
    return out


def _rows_layout(shape: Sequence[int], size: int, box_rows: int) -> Layout:
    """Boxes can be cut at any row; see `clipped` in gemm_producer.cuh."""
    (height, width), line = shape, shape[1] * size
    return (width, CLIP, CLIP + 1, height + 1), (line, 2**64 // CLIP - line, line), (box_rows, 1)


def _right_layout(shape: Sequence[int], size: int) -> Layout:
    """For weights or panels. Reads past an edge give zeros."""
    count, height, width = shape
    return (width, height, count, 1), (width, width * height, width), (TILE_N // 2, 1)


def _grad_layout(shape: Sequence[int], size: int, expert_stride: int, flip: bool) -> Layout:
    """The experts' rows as one matrix, with the boxes that gemm_writer.cuh stores."""
    E, N, C = shape
    height, line = (E - 1) * expert_stride // C + N, C * size
    if flip:
        return (C, height, 1, 1), (line, line, line), (BLOCK, 1)
    return (C, 8, height, 1), (2 * line, line, line), (8, 2)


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
    out_maps: list[bytes],
    accumulate: bool = False,
) -> None:
    """gemm_tiles.cuh describes the modes and the `Problem` struct."""
    gather = sources is not None and mode != "SCATTER"
    problem = (*groups(routing.offs_E), *mnk, *matrix(a), *matrix(b), sources, routing.top_k)
    a_map = NO_MAP if gather else tensor_map(a.values, _rows_layout, TILE_M)
    launch(
        "grouped_gemm",
        (mode, gather, out.dtype),
        *(a_map, tensor_map(b.values, _right_layout), out_maps[0] + out_maps[-1]),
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
    slot_R = routing.slot_R if gather or scatter else None
    (R, C), N = a_RC.values.shape, w_ENC.values.shape[1]
    R = R if slot_R is None else slot_R.shape[0]
    out_RN = a_RC.values.new_empty(R, N, dtype=dtype)
    if R:
        out_map = NO_MAP if scatter else tensor_map(out_RN, _rows_layout, WARP_ROWS)
        mode = "SCATTER" if scatter else "ROWS"
        _gemm(mode, slot_R, a_RC, w_ENC, routing, (R, N, C), out_RN, [out_map])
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
    maps = [tensor_map(out, _grad_layout, out.stride(0), flip) for out in outs]
    mode, mnk = "FLIPPED_GRAD" if flip else "GRAD", (a_TN.values.shape[1], b.values.shape[1], 0)
    _gemm(mode, b.tokens, a_TN, b, routing, mnk, outs[0], maps, accumulate)
