"""MXFP8 on Hopper's FP8 tensor cores, which know no block scales.

Scales are tied over each run of 512 values along the contraction, so the GEMM multiplies plain FP8
and applies them once a run. `rows` ties whole rows, so that a weight gradient can take them as they
are. interface.py documents each function and the shape suffixes.
"""

from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from ..compat import current_stream
from ..formats import BLOCK, Panels, Routing, TiedRows, TiedTiles, empty_panels
from . import blackwell, cuda, cuda_peers, cuda_routing, structs
from .cuda import address, ceil_div, groups, matrix
from .driver import Layout, launch, stream_counters, tensor_map

quantize, dequantize, quantize_weight = cuda.quantize, cuda.dequantize, cuda.quantize_weight
cast_shards, combine, output_bias_grads = cuda.cast_shards, cuda.combine, cuda.output_bias_grads
fetch_rows, fetch_sums = cuda_peers.fetch_rows, cuda_peers.fetch_sums
route, check_offsets = cuda_routing.route, cuda_routing.check_offsets
destinations, write_choices = cuda_routing.destinations, cuda_routing.write_choices
quantize_into, rows = partial(cuda.quantize_into, tie=True), partial(cuda.rows, tie=True)
weight, activate = partial(cuda.weight, tie=True), partial(cuda.activate, tie=True)
activate_backward = partial(cuda.activate_backward, tie=True)
blocked = blackwell.blocked

TILE_M, TILE_N = 128, 192
WARP_ROWS = 16
CLIP = 2**30
SHARED_MEMORY = 227 * 1024
NO_MAP = structs.TensorMap(())  # TMA neither gathers nor scatters


# No map says how many rows or panels there are, since that changes with each routing. The kernel
# reads none past the last.


def _rows_layout(size: int, width: int, box_rows: int) -> Layout:
    """Boxes can be cut at any row; see `clipped` in gemm_producer.cuh."""
    line = width * size
    return (width, CLIP, CLIP + 1, CLIP + 1), (line, 2**64 // CLIP - line, line), (box_rows, 1)


def _right_layout(size: int, height: int, width: int) -> Layout:
    """For weights or panels. Reads past a matrix's edge give zeros."""
    return (width, height, CLIP, 1), (width, width * height, width), (TILE_N // 2, 1)


def _grad_layout(size: int, E: int, N: int, C: int, expert_stride: int, flip: bool) -> Layout:
    """The experts' rows as one matrix, with the boxes that gemm_writer.cuh stores."""
    height, line = (E - 1) * expert_stride // C + N, C * size
    if flip:
        return (C, height, 1, 1), (line, line, line), (BLOCK, 1)
    return (C, 8, height, 1), (2 * line, line, line), (8, 2)


def _rows_map(x_RC: Tensor, box_rows: int) -> structs.TensorMap:
    index, width = x_RC.get_device(), x_RC.shape[1]
    return tensor_map(index, x_RC.data_ptr(), x_RC.itemsize, _rows_layout, width, box_rows)


@cache
def _resident_blocks(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count // 2 * 2


def _gemm(
    mode: str,
    sources: Tensor | None,
    a: TiedRows,
    b: TiedTiles | Panels,
    routing: Routing,
    mnk: tuple[int, int, int],
    out: Tensor,
    out_maps: list[structs.TensorMap],
    accumulate: bool = False,
) -> None:
    """gemm_tiles.cuh describes the modes."""
    gather, device = sources is not None and mode != "SCATTER", out.device
    if torch.cuda.is_current_stream_capturing():  # a graph may be replayed on any stream
        own = torch.zeros(2, dtype=torch.int32, device=device)
        counters = own.data_ptr()
    else:
        counters = stream_counters(device.index, current_stream(device.index))
    arguments = structs.grouped_gemm(
        a=NO_MAP if gather else _rows_map(a.values, TILE_M),
        b=tensor_map(
            device.index, b.values.data_ptr(), 1, _right_layout, mnk[1], b.values.shape[2]
        ),
        outputs=structs.Outputs((out_maps[0], out_maps[-1])),
        problem=structs.Problem(
            groups=groups(routing.offs_E, a.values.shape[0]),
            m=mnk[0],
            n=mnk[1],
            k=mnk[2],
            a=matrix(a),
            b=matrix(b),
            sources=address(sources),
            top_k=routing.top_k,
            out=out.data_ptr(),
            parts=len(out_maps),
            rows_per_group=out.stride(0) // out.shape[-1],
            accumulate=accumulate,
            counters=counters,
            a_rows=a.values.shape[0],
        ),
    )
    blocks, threads = _resident_blocks(device), 512 if gather else 384
    launch(arguments, (mode, gather, out.dtype), device, blocks, threads, SHARED_MEMORY)


def matmul(
    a_RC: TiedRows,
    w_ENC: TiedTiles,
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
        out_map = NO_MAP if scatter else _rows_map(out_RN, WARP_ROWS)
        mode = "SCATTER" if scatter else "ROWS"
        filled = R if routing.slot_R is None else 0  # spare rows need no zeros
        _gemm(mode, slot_R, a_RC, w_ENC, routing, (filled, N, C), out_RN, [out_map])
    return out_RN


def panels(b_RC: TiedRows, a_TN: TiedRows, routing: Routing) -> Panels:
    (R, C), device = b_RC.values.shape, b_RC.values.device
    (out,) = empty_panels(R, [C], routing, device)
    arguments = structs.transpose(
        input=matrix(b_RC),
        partner=matrix(a_TN),
        groups=groups(routing.offs_E, R),
        slot_of=address(routing.slot_R),
        top_k=routing.top_k,
        out=matrix(out),
        tokens=address(out.tokens),
        width=C,
    )
    launch(arguments, (), device, out.scales.shape[0] * ceil_div(C, 128))
    return out


def weight_grad(
    a_TN: TiedRows,
    b_RC: Panels,
    routing: Routing,
    outs: Sequence[Tensor],
    *,
    flip: bool = False,
    accumulate: bool = False,
) -> None:
    T, N = a_TN.values.shape
    if not T:  # TMA has no map for an empty tensor
        for out in () if accumulate else outs:
            out.zero_()
        return
    index, size, shape = outs[0].get_device(), outs[0].itemsize, (*outs[0].shape, outs[0].stride(0))
    maps = [tensor_map(index, out.data_ptr(), size, _grad_layout, *shape, flip) for out in outs]
    mode, mnk = "FLIPPED_GRAD" if flip else "GRAD", (N, b_RC.values.shape[1], 0)
    _gemm(mode, b_RC.tokens, a_TN, b_RC, routing, mnk, outs[0], maps, accumulate)
