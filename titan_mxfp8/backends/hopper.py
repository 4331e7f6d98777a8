"""MXFP8 on Hopper's FP8 tensor cores, which know no block scales.

Scales are tied over each run of 512 values along the contraction, so the GEMM multiplies plain FP8
and applies them once a run. interface.py documents each function and the shape suffixes.
"""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from . import cuda
from .cuda import RUN, ceil_div, combine, matrix, quantize, quantize_into, quantize_weight, route
from .driver import launch, tensor_map
from .interface import BLOCK, MX, Routing

__all__ = ["combine", "quantize", "quantize_into", "quantize_weight", "route"]
rows = partial(cuda.rows, tie=True)
weight = partial(cuda.weight, tie=True)
swiglu = partial(cuda.swiglu, tie=True)
swiglu_backward = partial(cuda.swiglu_backward, tie=True)

PANEL = TILE_M = 128
TILE_N = 192
WARP_ROWS = 16
SHARED_MEMORY = 227 * 1024


def _transpose(x: MX, routing: Routing, gather: bool) -> MX:
    """Grouped rows in the layout of groups.cuh."""
    (count, width), E = x.values.shape, routing.offs_E.shape[0]
    slot_R = routing.slot_R if gather else None
    count = count if slot_R is None else slot_R.shape[0]
    panels, runs, pieces = count // PANEL + E, count // RUN + E, ceil_div(width, 128)
    # Whole rows at once suit the memory best. But where a token has several rows, a narrow strip
    # of all tokens stays in the L2 cache from one to the next.
    across = min(pieces, 4) if gather and routing.top_k > 1 else pieces
    out = MX(x.values.new_empty(panels, width, PANEL), x.scales.new_empty(runs, width // BLOCK))
    launch(
        "transpose",
        (slot_R is not None,),
        *(matrix(x), (routing.offs_E, E, 0), slot_R, routing.top_k, *out, runs, across, width),
        device=x.values.device,
        blocks=runs * ceil_div(pieces, across) * across,
    )
    return out


def _operand_map(values: Tensor, box_rows: int) -> tuple[int, ...]:
    """For contiguous rows, weights or panels. Reads past an edge give zeros."""
    *batch, height, width = values.shape
    sizes, strides = (width, height, batch[0] if batch else 1), (width, width * height)
    return tensor_map(values.device, values.data_ptr(), 1, sizes, strides, box_rows)


def _output_map(out: Tensor, height: int) -> tuple[int, ...]:
    """Element (x, y, z) is in row y + z - 16, which lets the kernel clip a store at any row."""
    size, width = out.element_size(), out.shape[-1]
    address = out.data_ptr() - WARP_ROWS * width * size
    sizes, strides = (width, WARP_ROWS, height + 1), (width * size, width * size)
    return tensor_map(out.device, address, size, sizes, strides, WARP_ROWS)


@cache
def _resident_blocks(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count // 2 * 2


def _gemm(
    mode: str,
    a: MX,
    b: MX,
    routing: Routing,
    mnk: tuple[int, int, int],
    outs: Sequence[Tensor],
    accumulate: bool = False,
) -> None:
    """gemm_tiles.cuh describes the modes and the `Problem` struct."""
    out, E = outs[0], routing.offs_E.shape[0]
    group_rows = out.stride(0) // mnk[1] if out.ndim == 3 else 0
    out_maps = [_output_map(part, (E - 1) * group_rows + out.shape[-2]) for part in outs]
    problem = (routing.offs_E, E, 0, *mnk, *matrix(a), *matrix(b), routing.slot_R, routing.top_k)
    launch(
        "grouped_gemm",
        (mode, out.dtype),
        *(_operand_map(a.values, TILE_M), _operand_map(b.values, TILE_N // 2)),
        *(out_maps[0], out_maps[-1], (*problem, out, len(outs), group_rows, accumulate)),
        device=out.device,
        blocks=_resident_blocks(out.device),
        threads=384,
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
    mode, (R, C), N = "SCATTER" if scatter else "ROWS", a_RC.values.shape, w_ENC.values.shape[1]
    if gather and routing.slot_R is not None:
        mode, R = "GATHER", routing.slot_R.shape[0]
    out_RN = a_RC.values.new_empty(R, N, dtype=dtype)
    if R:
        _gemm(mode, a_RC, w_ENC, routing, (R, N, C), [out_RN])
    return out_RN


def weight_grad(
    a_RN: MX,
    b_RC: MX,
    routing: Routing,
    out_ENC: Sequence[Tensor],
    *,
    gather: tuple[bool, bool] = (False, False),
    accumulate: bool = False,
) -> None:
    a, b = _transpose(a_RN, routing, gather[0]), _transpose(b_RC, routing, gather[1])
    mnk = a_RN.values.shape[1], b_RC.values.shape[1], 0
    _gemm("WEIGHT_GRAD", a, b, routing, mnk, out_ENC, accumulate)
