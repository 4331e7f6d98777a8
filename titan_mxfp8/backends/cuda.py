"""The casts and the steps between the GEMMs, on our kernels, for any recent NVIDIA GPU.

interface.py documents each function. With `tie`, the blocks of each run share their largest scale,
as the Hopper GEMM needs; in `rows`, those of a whole row do.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import (
    BLOCK,
    MX,
    RUN,
    BiasGrads,
    Gating,
    HiddenGrads,
    OutputBias,
    Panels,
    Placement,
    Routing,
    Rows,
    TiedRows,
    TiedTiles,
    Tiles,
    empty_panels,
    empty_rows,
    empty_tiles,
)
from . import structs
from .driver import launch

_FUNCTORS = {"silu": "Silu", "gelu": "Gelu", "gelu_tanh": "GeluTanh", "relu2": "Relu2"}
_NO_MATRIX = structs.MX(None, None, 0, 0)
_NO_OPERANDS = structs.Operands((_NO_MATRIX, _NO_MATRIX), (_NO_MATRIX, _NO_MATRIX), None)
_NO_BIAS = structs.OutputBias(None, None, structs.Groups(None, 0, 0))
_MOST_BLOCKS = 2**14  # enough to even out the SMs' shares, and few enough to cost little when idle


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


def matrix(x: Tensor | MX | None) -> structs.MX:
    if isinstance(x, tuple):
        values, scales = x.values, x.scales
        return structs.MX(
            values.data_ptr(), scales.data_ptr(), values.stride()[-2], scales.stride()[-2]
        )
    return _NO_MATRIX if x is None else structs.MX(x.data_ptr(), None, x.stride(-2), 0)


def groups(offs_E: Tensor | None, rows: int) -> structs.Groups:
    if offs_E is None:
        return structs.Groups(ends=None, count=1, size=rows)
    return structs.Groups(ends=offs_E.data_ptr(), count=offs_E.shape[0], size=0)


def _is_aligned(x: Tensor) -> bool:
    """Whether the kernels can read its rows in 16-byte vectors. Autograd's zeros have no memory."""
    (*strides, last), start = x.stride(), x.data_ptr()
    return last == 1 and start > 0 and not math.gcd(start, math.gcd(*strides) * x.itemsize) % 16


def _aligned(x: Tensor) -> Tensor:
    return x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def _readable(x: Tensor | MX) -> tuple[Tensor | MX, Tensor]:
    """`x` or a copy that kernels can read, and its values. Hold on to them until the launch."""
    if not isinstance(x, tuple):
        return (x := _aligned(x)), x
    values, scales = _aligned(x.values), x.scales
    return Rows(values, scales if scales.stride(-1) == 1 else scales.contiguous()), values


def _warp_per_run(rows: int, width: int) -> int:
    """The blocks of a kernel that uses `RowRun`."""
    return ceil_div(rows * ceil_div(width, RUN), 8)


def quantize_into(
    x_TD: Tensor | MX, row_TK: Tensor | None, out_RD: Rows | TiedRows, *, tie: bool
) -> None:
    x_TD, data = _readable(x_TD)
    T, D = data.shape
    runs = ceil_div(D, RUN)
    warps = ceil_div(runs, ceil_div(runs, 16))  # the fewest that need no more turns than 16 would
    arguments = structs.cast_rows(
        input=matrix(x_TD),
        out=matrix(out_RD),
        row_of=address(row_TK),
        top_k=1 if row_TK is None else row_TK.shape[1],
        width=D,
    )
    launch(arguments, (data.dtype, tie and type(out_RD) is TiedRows), data.device, T, 32 * warps)


def quantize(x: Tensor) -> Rows:
    width = x.shape[-1]
    out = Rows(*empty_rows(x.numel() // width, width, x.device))
    vector = 16 // x.element_size()
    if x.ndim > 1 and x.numel() and x.shape[-2] % vector == 0 and _is_aligned(x.mT):
        stored = x.mT.reshape(-1, width, x.shape[-2])
        arguments = structs.cast_columns(
            input=stored.data_ptr(),
            batch_stride=stored.stride(0),
            row_stride=stored.stride(1),
            out=matrix(out),
            height=width,
            width=x.shape[-2],
        )
        blocks = len(stored) * ceil_div(width, RUN) * ceil_div(x.shape[-2], 8 * vector)
        launch(arguments, (x.dtype,), x.device, blocks)
    else:
        quantize_into(x.reshape(-1, width), None, out, tie=False)
    return Rows(out.values.view(x.shape), out.scales.view(*x.shape[:-1], width // BLOCK))


def dequantize(x_RC: Rows | TiedRows, dtype: torch.dtype) -> Tensor:
    source, values = _readable(x_RC)
    R, C = values.shape
    out_RC = torch.empty(R, C, dtype=dtype, device=values.device)
    arguments = structs.dequantize(input=matrix(source), out=out_RC.data_ptr(), rows=R, width=C)
    launch(arguments, (dtype,), values.device, _warp_per_run(R, C))
    return out_RC


def rows(x_RC: Tensor | Rows, *, tie: bool) -> TiedRows:
    data = x_RC.values if isinstance(x_RC, tuple) else x_RC
    R, C = data.shape
    out_RC = TiedRows(*empty_rows(R, C, data.device))
    quantize_into(x_RC, None, out_RC, tie=tie)
    return out_RC


def _part(w_ENC: Tensor | MX, values: Tensor) -> structs.Part:
    scale_stride = w_ENC.scales.stride(0) if isinstance(w_ENC, tuple) else 0
    return structs.Part(matrix(w_ENC), values.stride(0), scale_stride)


def weight(
    parts_ENC: Sequence[Tensor | Tiles], *, plain: bool = True, transposed: bool = False, tie: bool
) -> list[TiedTiles]:
    sources = [_readable(part) for part in parts_ENC]
    first = sources[0][1]
    if first.dtype != sources[-1][1].dtype:  # the kernel reads one type
        tiles = [part if isinstance(part, Tiles) else quantize_weight(part) for part in parts_ENC]
        return weight(tiles, plain=plain, transposed=transposed, tie=tie)
    (E, N, C), device = first.shape, first.device
    N *= len(sources)
    out_ENC = TiedTiles(*empty_tiles(E, N, C, device)) if plain else None
    out_ECN = TiedTiles(*empty_tiles(E, C, N, device)) if transposed else None
    parts = [_part(*source) for source in sources]
    arguments = structs.cast_weight(
        first=parts[0],
        second=parts[-1],
        parts=len(parts),
        plain=matrix(out_ENC),
        transposed=matrix(out_ECN),
        stripes=N // BLOCK,
        width=C,
    )
    height, peers = (128, 4) if transposed else (BLOCK, 1)
    blocks = E * ceil_div(N, height * peers) * peers * ceil_div(C, RUN)
    launch(arguments, (first.dtype, tie, transposed), device, blocks, shared=height * RUN)
    return [out for out in (out_ENC, out_ECN) if out]


def quantize_weight(w_ENC: Tensor) -> Tiles:
    return Tiles(*weight([w_ENC], tie=False)[0])


def cast_shards(shards: Sequence[tuple[Tensor, Placement]], scales: Tensor, values: Tensor) -> None:
    for first in range(0, len(shards), structs.MOST_SHARDS):
        own = [(_aligned(shard), at) for shard, at in shards[first : first + structs.MOST_SHARDS]]
        each, blocks = [], 0
        for shard, at in own:
            each.append(structs.Shard(shard.data_ptr(), *at, blocks))  # type: ignore[call-arg]
            blocks += at.matrices * at.stripes * ceil_div(at.width, RUN)
        arguments = structs.cast_shards(
            shards=structs.Shards(tuple(each)),
            count=len(each),
            values=values.data_ptr(),
            scales=scales.data_ptr(),
        )
        launch(arguments, (own[0][0].dtype,), scales.device, blocks)


def _gating(routing: Routing, gating: Gating, bias_EP: Tensor | None, R: int) -> structs.Gating:
    _, alpha, limit, up_offset = gating.activation
    return structs.Gating(
        scores=address(gating.scores_TK),
        slot_of=address(routing.slot_R),
        bias=address(bias_EP),
        groups=groups(routing.offs_E, R),
        alpha=alpha,
        limit=math.inf if limit is None else limit,
        up_offset=up_offset,
    )


def _form(gating: Gating) -> tuple[Any, ...]:
    """The `Form` of activation.cuh."""
    kind, *shape = gating.activation
    is_shaped, is_biased = shape != [1, None, 0], gating.bias_EP is not None
    return "Form", _FUNCTORS[kind], gating.layout, is_shaped, is_biased, gating.score_before


def activate(pre_RP: Tensor, routing: Routing, gating: Gating, *, tie: bool) -> TiedRows:
    (R, P), device = pre_RP.shape, pre_RP.device
    H, bias_EP = P // gating.inputs, None if gating.bias_EP is None else _aligned(gating.bias_EP)
    out_RH = TiedRows(*empty_rows(R, H, device))
    arguments = structs.activate(
        pre=pre_RP.data_ptr(),
        gating=_gating(routing, gating, bias_EP, R),
        out=matrix(out_RH),
        hidden=H,
    )
    launch(arguments, (_form(gating), tie), device, min(_warp_per_run(R, H), _MOST_BLOCKS))
    return out_RH


def activate_backward(
    grad_RH: Tensor,
    pre_RP: Tensor,
    routing: Routing,
    gating: Gating,
    partners_TD: tuple[TiedRows, TiedRows] | None,
    *,
    tie: bool,
) -> HiddenGrads:
    (R, H), P, device = grad_RH.shape, pre_RP.shape[1], grad_RH.device
    grad_RP, pieces = TiedRows(*empty_rows(R, P, device)), ceil_div(P, RUN)
    pre_panels = hidden_panels = hidden_RH = None
    operands = _NO_OPERANDS
    if partners_TD and tie:
        pre_panels, hidden_panels = empty_panels(R, (P, H), routing, device)
        operands = structs.Operands(
            partners=(matrix(partners_TD[0]), matrix(partners_TD[1])),
            panels=(matrix(pre_panels), matrix(hidden_panels)),
            tokens=address(pre_panels.tokens),
        )
    elif partners_TD:
        pre_panels = Panels(*grad_RP)
        hidden_panels = hidden_RH = Panels(*empty_rows(R, H, device))
    terms = None if gating.scores_TK is None else gating.scores_TK.new_empty(pieces, R)
    bias_EP = None if gating.bias_EP is None else _aligned(gating.bias_EP)
    biased_RP = None if bias_EP is None else torch.empty_like(pre_RP)
    arguments = structs.activate_backward(
        grad=grad_RH.data_ptr(),
        pre=pre_RP.data_ptr(),
        gating=_gating(routing, gating, bias_EP, R),
        out=structs.Gradients(
            pre=matrix(grad_RP),
            hidden=matrix(hidden_RH),
            scores=address(terms),
            rows=R,
            biased=address(biased_RP),
        ),
        operands=operands,
        top_k=routing.top_k,
        hidden=H,
    )
    blocks = (R // RUN + routing.experts) * pieces * 8  # a cluster for each piece of each run
    shared = (52 if gating.inputs == 2 else 68) * 1024
    launch(arguments, (_form(gating), tie), device, blocks, 128, shared)
    return HiddenGrads(
        grad_RP,
        pre_panels,
        hidden_panels,
        None if terms is None or routing.row_TK is None else _sum_scores(terms, routing.row_TK),
        None if biased_RP is None else _group_sum(biased_RP, routing),
    )


def _sum_scores(terms: Tensor, row_TK: Tensor) -> Tensor:
    (pieces, R), out_TK, slots = terms.shape, terms.new_empty(*row_TK.shape), row_TK.numel()
    arguments = structs.sum_scores(
        terms=terms.data_ptr(),
        row_of=row_TK.data_ptr(),
        out=out_TK.data_ptr(),
        slots=slots,
        rows=R,
        pieces=pieces,
    )
    launch(arguments, (), terms.device, ceil_div(slots, 256))
    return out_TK


def _group_sum(x_RC: Tensor, routing: Routing) -> Tensor:
    (R, C), E = x_RC.shape, routing.experts
    out_EC = x_RC.new_empty(E, C, dtype=torch.float32)
    arguments = structs.group_sum(
        rows=x_RC.data_ptr(), groups=groups(routing.offs_E, R), out=out_EC.data_ptr(), width=C
    )
    launch(arguments, (), x_RC.device, E * ceil_div(C, 64), 512)
    return out_EC


def _output_bias(bias: OutputBias, routing: Routing) -> structs.OutputBias:
    return structs.OutputBias(
        bias.values_ED.data_ptr(), address(bias.scores_TK), groups(routing.offs_E, 0)
    )


def combine(
    rows_RD: Tensor,
    routing: Routing,
    dtype: torch.dtype,
    bias: OutputBias | None = None,
    into_TD: Tensor | None = None,
) -> Tensor:
    row_TK, D, device = routing.row_TK, rows_RD.shape[1], rows_RD.device
    assert row_TK is not None
    (T, K), bias = row_TK.shape, bias and OutputBias(_aligned(bias.values_ED), bias.scores_TK)
    out_TD = torch.empty(T, D, dtype=dtype, device=device) if into_TD is None else into_TD
    arguments = structs.combine(
        rows=rows_RD.data_ptr(),
        row_of=row_TK.data_ptr(),
        top_k=K,
        out=out_TD.data_ptr(),
        out_stride=out_TD.stride(0),
        tokens=T,
        width=D,
        sparse=into_TD is not None,
        bias=_output_bias(bias, routing) if bias else _NO_BIAS,
    )
    launch(arguments, (dtype, bool(bias)), device, _warp_per_run(T, D))
    return out_TD


def output_bias_grads(grad_TD: Tensor | TiedRows, routing: Routing, bias: OutputBias) -> BiasGrads:
    source, values = _readable(grad_TD)
    (_, slot_R, row_TK), (E, D) = routing, bias.values_ED.shape
    assert slot_R is not None and row_TK is not None
    bias, pieces = OutputBias(_aligned(bias.values_ED), bias.scores_TK), ceil_div(D, 128)
    out_ED = bias.values_ED.new_empty(E, D)
    terms = None if bias.scores_TK is None else out_ED.new_empty(pieces, slot_R.shape[0])
    arguments = structs.output_bias_grads(
        grad=matrix(source),
        bias=_output_bias(bias, routing),
        slot_of=slot_R.data_ptr(),
        top_k=routing.top_k,
        width=D,
        out=out_ED.data_ptr(),
        terms=address(terms),
        rows=slot_R.shape[0],
    )
    launch(arguments, (values.dtype,), values.device, E * pieces, 512)
    return BiasGrads(out_ED, None if terms is None else _sum_scores(terms, row_TK))
