"""MXFP8 on Hopper's FP8 tensor cores, which know no block scales.

Scales are tied over each run of 512 values along the contraction, so the GEMM multiplies plain FP8
and applies them once a run. interface.py documents each function and the shape suffixes.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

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


def _transpose(x: MX, offs_E: Tensor | None, slot_R: Tensor | None = None, top_k: int = 1) -> MX:
    """Grouped rows, or weights if there are no offsets, in the layout of groups.cuh."""
    device, width = x.values.device, x.values.shape[-1]
    count = x.values.numel() // width if slot_R is None else len(slot_R)
    groups = (None, *x.values.shape[:2]) if offs_E is None else (offs_E, len(offs_E), 0)
    panels, runs = count // PANEL + groups[1], count // RUN + groups[1]
    out = MX(x.values.new_empty(panels, width, PANEL), x.scales.new_empty(runs, width // BLOCK))
    arguments = matrix(x), BLOCK if offs_E is None else 1, groups, slot_R, top_k, *out, runs, width
    launch("transpose", (), *arguments, device=device, blocks=runs * 4 * ceil_div(width, 512))
    return out


def _operand_map(values: Tensor, box_rows: int) -> Any:
    """For contiguous rows, weights or panels. Reads past an edge give zeros."""
    *batch, height, width = values.shape
    sizes, strides = (width, height, batch[0] if batch else 1), (width, width * height)
    return tensor_map(values.device, values.data_ptr(), 1, sizes, strides, box_rows)


def _output_map(out: Tensor, height: int) -> Any:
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
    offs_E: Tensor,
    mnk: tuple[int, int, int],
    outs: Sequence[Tensor],
    accumulate: bool = False,
) -> None:
    """gemm_tiles.cuh describes the modes and the `Problem` struct."""
    out = outs[0]
    group_rows = out.stride(0) // mnk[1] if out.ndim == 3 else 0
    out_maps = [_output_map(part, (len(offs_E) - 1) * group_rows + out.shape[-2]) for part in outs]
    problem = (offs_E, len(offs_E), 0, *mnk, a.scales, b.scales, a.scales.stride(0))
    launch(
        "grouped_gemm",
        (mode, out.dtype, TILE_N),
        *(_operand_map(a.values, TILE_M), _operand_map(b.values, TILE_N // 2)),
        *(out_maps[0], out_maps[-1], (*problem, len(outs), group_rows, accumulate)),
        device=out.device,
        blocks=_resident_blocks(out.device),
        threads=384,
        shared=SHARED_MEMORY,
    )


def matmul(
    a: MX, w_ENC: MX, offs_E: Tensor, dtype: torch.dtype, *, transposed: bool = False
) -> Tensor:
    (m, k), n = a.values.shape, w_ENC.values.shape[2 if transposed else 1]
    out = a.values.new_empty(m, n, dtype=dtype)
    if m:
        mode, b = ("INPUT_GRAD", _transpose(w_ENC, None)) if transposed else ("FORWARD", w_ENC)
        _gemm(mode, a, b, offs_E, (m, n, k), [out])
    return out


def weight_grad(
    a_RN: MX,
    b_RC: MX,
    routing: Routing,
    out_ENC: Sequence[Tensor],
    *,
    gather: tuple[bool, bool] = (False, False),
    accumulate: bool = False,
) -> None:
    top_k = 1 if routing.row_TK is None else routing.row_TK.shape[1]
    a, b = (
        _transpose(
            cuda.readable(x), routing.offs_E, routing.slot_R if holds_tokens else None, top_k
        )
        for x, holds_tokens in zip((a_RN, b_RC), gather, strict=True)
    )
    mnk = a_RN.values.shape[1], b_RC.values.shape[1], 0
    _gemm("WEIGHT_GRAD", a, b, routing.offs_E, mnk, out_ENC, accumulate)
