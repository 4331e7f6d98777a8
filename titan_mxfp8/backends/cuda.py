"""The casts and the steps between the GEMMs, on our kernels, for any recent NVIDIA GPU.

interface.py documents each function and the shape suffixes. With `tie`, the blocks of each run of
512 values share their largest scale, as the Hopper GEMM needs; in `rows`, those of a whole row do.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any

import torch
from torch import Tensor

from .driver import launch
from .interface import BLOCK, MX, Gating, Routing, SwigluGrads
from .panels import RUN, empty_panels


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _is_aligned(x: Tensor) -> bool:
    """Whether the kernels can read its rows in 16-byte vectors. Autograd's zeros have no memory."""
    (*strides, last), address = x.stride(), x.data_ptr()
    return last == 1 and address > 0 and not gcd(address, gcd(*strides) * x.itemsize) % 16


def _aligned(x: Tensor) -> Tensor:
    return x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def _readable(x: Tensor | MX) -> Tensor | MX:
    if isinstance(x, Tensor):
        return _aligned(x)
    return MX(_aligned(x.values), x.scales if x.scales.stride(-1) == 1 else x.scales.contiguous())


def matrix(x: Tensor | MX | None) -> tuple[Any, ...]:
    """The `MX` struct of mx.cuh."""
    if x is None:
        return 0, 0, 0, 0
    if isinstance(x, Tensor):
        return x, None, x.stride(-2), 0
    return x.values, x.scales, x.values.stride(-2), x.scales.stride(-2)


def groups(offs_E: Tensor) -> tuple[Any, ...]:
    """The `Groups` struct of groups.cuh."""
    return offs_E, offs_E.shape[0], 0


def _data(x: Tensor | MX) -> Tensor:
    return x if isinstance(x, Tensor) else x.values


def _row_grid(x_RC: Tensor) -> dict[str, Any]:
    """One warp for each run of each row."""
    blocks = ceil_div(x_RC.shape[0] * ceil_div(x_RC.shape[1], RUN), 8)
    return {"device": x_RC.device, "blocks": blocks}


def quantize_into(x_TD: Tensor | MX, row_TK: Tensor | None, out_RD: MX, tie: bool = False) -> None:
    """Casts each token, unless it is MXFP8 already, and writes it to each of its rows."""
    x_TD = _readable(x_TD)
    data, top_k = _data(x_TD), 1 if row_TK is None else row_TK.shape[1]
    T, D = data.shape
    runs = ceil_div(D, RUN)
    warps = ceil_div(runs, ceil_div(runs, 16))  # the fewest that need no more turns than 16 would
    arguments = matrix(x_TD), matrix(out_RD), row_TK, top_k, D
    launch(
        "cast_rows", (data.dtype, tie), *arguments, device=data.device, blocks=T, threads=32 * warps
    )


def quantize(x: Tensor) -> MX:
    width = x.shape[-1]
    out = MX.empty((x.numel() // width, width), x.device)
    vector = 16 // x.element_size()
    if x.ndim > 1 and x.numel() and x.shape[-2] % vector == 0 and _is_aligned(x.mT):
        stored = x.mT.reshape(-1, width, x.shape[-2])
        blocks = len(stored) * ceil_div(width, RUN) * ceil_div(x.shape[-2], 8 * vector)
        arguments = stored, *stored.stride()[:2], matrix(out), *stored.shape[1:]
        launch("cast_columns", (x.dtype,), *arguments, device=x.device, blocks=blocks)
    else:
        quantize_into(x.reshape(-1, width), None, out)
    return MX(out.values.view(x.shape), out.scales.view(*x.shape[:-1], width // BLOCK))


def dequantize(x_RC: MX, dtype: torch.dtype) -> Tensor:
    out_RC = torch.empty(x_RC.values.shape, dtype=dtype, device=x_RC.values.device)
    launch(
        "dequantize", (dtype,), matrix(_readable(x_RC)), out_RC, *out_RC.shape, **_row_grid(out_RC)
    )
    return out_RC


def rows(x_RC: Tensor | MX, *, tie: bool) -> MX:
    data = _data(x_RC)
    out_RC = MX.empty(data.shape, data.device)
    quantize_into(x_RC, None, out_RC, tie)
    return out_RC


def _part(w_ENC: Tensor | MX) -> tuple[Any, ...]:
    """The `Part` struct of cast_weight.cu."""
    w_ENC = _readable(w_ENC)
    scale_stride = w_ENC.scales.stride(0) if isinstance(w_ENC, MX) else 0
    return *matrix(w_ENC), _data(w_ENC).stride(0), scale_stride


def weight(
    parts_ENC: Sequence[Tensor | MX], *, plain: bool = True, transposed: bool = False, tie: bool
) -> list[MX]:
    if _data(parts_ENC[0]).dtype != _data(parts_ENC[-1]).dtype:  # the kernel reads one type
        parts_ENC = [part if isinstance(part, MX) else quantize_weight(part) for part in parts_ENC]
    first, parts = _data(parts_ENC[0]), [_part(part) for part in parts_ENC]
    E, N, C = first.shape
    N *= len(parts)
    outs = [
        MX.empty(shape, first.device, tiles=True) if wanted else None
        for shape, wanted in (((E, N, C), plain), ((E, C, N), transposed))
    ]
    height, peers = (128, 4) if transposed else (BLOCK, 1)
    launch(
        "cast_weight",
        (first.dtype, tie, transposed),
        *(parts[0], parts[-1], len(parts)),
        *map(matrix, outs),
        *(N // BLOCK, C),
        device=first.device,
        blocks=E * ceil_div(N, height * peers) * peers * ceil_div(C, RUN),
        shared=height * RUN,
    )
    return [out for out in outs if out]


def quantize_weight(w_ENC: Tensor) -> MX:
    return weight([w_ENC], tie=False)[0]


def route(ids_TK: Tensor, num_experts: int, num_rows: int | None = None) -> Routing:
    ids_TK, slots = ids_TK.contiguous(), ids_TK.numel()
    least_id, num_rows = (0, slots) if num_rows is None else (-1, num_rows)
    chunk_size = 256 * max(ceil_div(slots, 256 * 1024), 1)
    chunks = max(ceil_div(slots, chunk_size), 1)
    shapes = num_experts * chunks, num_experts, num_rows, ids_TK.shape
    counts, *routing = (ids_TK.new_empty(shape, dtype=torch.int32) for shape in shapes)
    for place in (False, True):
        launch(
            "route",
            (ids_TK.dtype, place),
            *(ids_TK, slots, chunk_size, num_experts, least_id),
            *(counts.cumsum(0, dtype=torch.int32) if place else counts, *routing, num_rows),
            device=ids_TK.device,
            blocks=chunks,
            threads=32,
            shared=4 * num_experts,
        )
    return Routing(*routing)


def check_offsets(offs_E: Tensor, num_rows: int) -> None:
    launch("check_offsets", (), groups(offs_E), num_rows, device=offs_E.device, blocks=1)


def _gating(routing: Routing, gating: Gating) -> tuple[Any, ...]:
    """The `Gating` struct of swiglu.cuh, and the limit."""
    bias = None if gating.bias_E2H is None else _aligned(gating.bias_E2H)
    struct = gating.scores_TK, routing.slot_R, bias, *groups(routing.offs_E)
    return struct, float(gating.limit or 0)


def _variant(gating: Gating, tie: bool) -> tuple[bool, bool, bool]:
    """The template arguments of both SwiGLU kernels."""
    return gating.limit is not None, gating.score_before, tie


def swiglu(pre_R2H: Tensor, routing: Routing, gating: Gating, *, tie: bool) -> MX:
    R, H = pre_R2H.shape[0], pre_R2H.shape[1] // 2
    out_RH = MX.empty((R, H), pre_R2H.device)
    arguments = pre_R2H, *_gating(routing, gating), matrix(out_RH), R, H
    launch("swiglu", _variant(gating, tie), *arguments, **_row_grid(out_RH.values))
    return out_RH


def swiglu_backward(
    grad_RH: Tensor,
    pre_R2H: Tensor,
    routing: Routing,
    gating: Gating,
    partners_TD: tuple[MX, MX] | None,
    *,
    tie: bool,
) -> SwigluGrads:
    (R, H), device, E = grad_RH.shape, grad_RH.device, routing.offs_E.shape[0]
    grad_R2H, pieces = MX.empty((R, 2 * H), device), ceil_div(2 * H, RUN)
    factors: tuple[MX, MX] | None = None
    hidden_RH = tokens = terms = scores_TK = biased_R2H = bias_E2H = None
    operands: tuple[MX | None, ...] = (None,) * 4
    if partners_TD and tie:
        first, second = empty_panels(R, (2 * H, H), routing)
        factors, operands, tokens = (first, second), (*partners_TD, first, second), first.tokens
    elif partners_TD:
        factors = grad_R2H, (hidden_RH := MX.empty((R, H), device))
    if gating.scores_TK is not None:
        terms, scores_TK = gating.scores_TK.new_empty(pieces, R), torch.empty_like(gating.scores_TK)
    if gating.bias_E2H is not None:
        biased_R2H, bias_E2H = torch.empty_like(pre_R2H), torch.empty_like(gating.bias_E2H)
    launch(
        "swiglu_backward",
        _variant(gating, tie),
        *(grad_RH, pre_R2H, *_gating(routing, gating)),
        (*matrix(grad_R2H), *matrix(hidden_RH), terms, R, biased_R2H),
        *((*sum(map(matrix, operands), ()), tokens), routing.top_k, H),
        device=device,
        blocks=(R // RUN + E) * pieces * 8,  # a cluster for each piece of each run
        threads=128,
        shared=52 * 1024,
    )
    if scores_TK is not None:
        slots = scores_TK.numel()
        sums = terms, routing.row_TK, scores_TK, slots, R, pieces
        launch("sum_scores", (), *sums, device=device, blocks=ceil_div(slots, 256))
    if bias_E2H is not None:
        arguments = biased_R2H, groups(routing.offs_E), bias_E2H, 2 * H
        launch(
            "group_sum", (), *arguments, device=device, blocks=bias_E2H.numel() // 64, threads=512
        )
    return SwigluGrads(grad_R2H, factors, scores_TK, bias_E2H)


def combine(rows_RD: Tensor, row_TK: Tensor, dtype: torch.dtype) -> Tensor:
    out_TD = rows_RD.new_empty(row_TK.shape[0], rows_RD.shape[1], dtype=dtype)
    arguments = rows_RD, row_TK, row_TK.shape[1], out_TD, *out_TD.shape
    launch("combine", (dtype,), *arguments, **_row_grid(out_TD))
    return out_TD
