"""Exact MXFP8 in plain PyTorch: quantize, dequantize, multiply. The oracle for the other backends.

interface.py documents each function and the shape suffixes.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import (
    BLOCK,
    E4M3,
    INTERLEAVED,
    MX,
    UNGATED,
    BiasGrads,
    Choices,
    Gating,
    HiddenGrads,
    Outboxes,
    OutputBias,
    Panels,
    Placement,
    Routing,
    Rows,
    TiedRows,
    TiedTiles,
    Tiles,
)
from .activations import activated
from .layout import blocked_shape, tiled


def _scale_bytes(amax: Tensor) -> Tensor:
    """The smallest power of two not below amax / 448, and 255 for NaN or Inf."""
    # 448 is 1.75 * 2^8, so a mantissa above 1.75 must carry into the exponent.
    exponent = ((amax.view(torch.int32) + 0x1FFFFF) >> 23) - 8
    return exponent.clamp_(min=0).masked_fill_(~amax.isfinite(), 255).to(torch.uint8)


def _to_float(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu).float()


def _scaled(blocks: Tensor, scales: Tensor) -> Tensor:
    return (blocks / _to_float(scales)).nan_to_num_(nan=torch.nan).to(E4M3)  # one NaN, of one sign


def _cast(blocks: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    scales = _scale_bytes(blocks.abs().amax(dims, keepdim=True))
    return _scaled(blocks, scales), scales.squeeze(dims)


def dequantize(x: MX, dtype: torch.dtype = torch.float32) -> Tensor:
    """Of weights too."""
    scales = _to_float(x.scales)
    if x.scales.shape[:-1] != x.values.shape[:-1]:
        scales = scales.repeat_interleave(BLOCK, -2)
    return (x.values.float().unflatten(-1, (-1, BLOCK)) * scales[..., None]).flatten(-2).to(dtype)


def quantize(x: Tensor) -> Rows:
    values, scales = _cast(x.float().contiguous().unflatten(-1, (-1, BLOCK)), (-1,))
    return Rows(values.flatten(-2), scales)


def quantize_into(x_TD: Tensor | TiedRows, row_TK: Tensor | None, out_RD: Rows | TiedRows) -> None:
    cast_TD = quantize(x_TD) if isinstance(x_TD, Tensor) else x_TD
    if row_TK is None:
        row_TK = torch.arange(len(cast_TD.values), device=cast_TD.values.device)[:, None]
    token, choice = (row_TK >= 0).nonzero(as_tuple=True)
    for source, target in zip(cast_TD, out_RD, strict=True):
        target.view(torch.uint8)[row_TK[token, choice]] = source.view(torch.uint8)[token]


def _tiled(w_ENC: Tensor) -> Tensor:
    blocks = w_ENC.bfloat16().float().contiguous().unflatten(2, (-1, BLOCK))
    return blocks.unflatten(1, (-1, BLOCK))


def quantize_weight(w_ENC: Tensor) -> Tiles:
    values, scales = _cast(_tiled(w_ENC), (2, 4))
    return Tiles(values.view(w_ENC.shape), scales)


def cast_shards(shards: Sequence[tuple[Tensor, Placement]], scales: Tensor, values: Tensor) -> None:
    for shard, at in shards:
        # Zeros stand for the other ranks' rows of the same tiles, and need no scale.
        padding = (0, 0, at.skipped_rows, -(at.skipped_rows + at.rows) % BLOCK)
        w_ENC = F.pad(shard.view(at.matrices, at.rows, at.width), padding)
        strides = at.tiles_down * at.tiles_across, at.tiles_across, 1
        tiles = at.matrices, at.stripes, at.width // BLOCK
        own = scales[at.scales_at :].as_strided(tiles, strides)
        own.copy_(quantize_weight(w_ENC).scales.maximum(own))
        cast_ENC = _scaled(_tiled(w_ENC), own[:, :, None, :, None]).view(w_ENC.shape)
        kept = cast_ENC.view(torch.uint8).narrow(1, at.skipped_rows, at.rows)
        values.narrow(0, at.values_at, shard.numel()).copy_(kept.flatten())


def _check_ids(ids: Tensor, least: int, num_experts: int) -> None:
    if len(wrong := ids[(ids < least) | (ids >= num_experts)]):
        raise ValueError(f"expert ids must be in [0, {num_experts}), but one is {wrong[0].item()}")


def route(ids_TK: Tensor, num_experts: int, num_rows: int | None = None) -> Routing:
    ids = ids_TK.flatten().long()
    _check_ids(ids, 0 if num_rows is None else -1, num_experts)
    ids = ids.masked_fill(ids < 0, num_experts)
    offs_E = ids.bincount(minlength=num_experts)[:num_experts].cumsum(0, dtype=torch.int32)
    order = ids.argsort(stable=True)
    row_TK = order.argsort().masked_fill_(ids == num_experts, -1).int().view(ids_TK.shape)
    return Routing(offs_E, order[:num_rows].int(), row_TK)


def check_offsets(offs_E: Tensor, num_rows: int, what: str = "row") -> None:
    ends = offs_E.tolist()
    if any(start > end for start, end in pairwise([0, *ends, num_rows])):
        raise ValueError(
            f"offs must rise from 0 to at most the {what} count, {num_rows}, but it is {ends}"
        )


def destinations(ids_TK: Tensor, experts_per_rank: int, counts: Tensor) -> Tensor:
    ranks = len(counts)
    _check_ids(ids_TK, 0, experts_per_rank * ranks)
    rank_TK = ids_TK // experts_per_rank
    repeated_TK = (rank_TK[:, :, None] == rank_TK[:, None, :]).tril_(-1).any(2)
    counts[:, 0] += rank_TK[~repeated_TK].bincount(minlength=ranks)
    counts[:, 1] += rank_TK.flatten().bincount(minlength=ranks)
    return rank_TK.masked_fill(repeated_TK, -1).int()


def write_choices(
    scores_TK: Tensor, ids_TK: Tensor, row_TK: Tensor, experts_per_rank: int, out: Tensor
) -> Tensor:
    rank_TK = ids_TK // experts_per_rank
    together_TKK = rank_TK[:, :, None] == rank_TK[:, None, :]
    token, choice = (row_TK >= 0).nonzero(as_tuple=True)
    local = (ids_TK[token] % experts_per_rank).masked_fill(~together_TKK[token, choice], -1)
    out[row_TK[token, choice]] = torch.cat([scores_TK.view(torch.int32)[token], local.int()], 1)
    return row_TK[:, None].masked_fill(~together_TKK, -1).amax(2).long()


def fetch_rows(
    outboxes: Outboxes, out_VW: Tensor, present: Tensor, choices: Choices | None = None
) -> None:
    (V, W), P = out_VW.shape, len(outboxes.each)
    size, bits = V // P * W, 1 << torch.arange(32, device=present.device)
    if choices:
        scores_VK, ids_VK, E = choices
        end = size + 2 * ids_VK.nbytes // P
        theirs = torch.cat([box[size:end] for box in outboxes.each]).view(torch.int32)
        scores, ids = theirs.view(V, 2, ids_VK.shape[1]).unbind(1)
        ids = ids - outboxes.table_P2[:, 1:].repeat_interleave(V // P, 0) * E
        scores_VK.view(torch.int32).copy_(scores)
        ids_VK.copy_(ids.masked_fill_((ids < 0) | (ids >= E), -1))
        present.copy_(((ids >= 0).any(1).view(-1, 32) * bits).sum(1))
    is_present_V = (present[:, None] & bits).flatten() != 0
    rows_VW = torch.cat([box[:size] for box in outboxes.each]).view(V, W)
    out_VW[is_present_V] = rows_VW[is_present_V]


def fetch_sums(
    outboxes: Outboxes,
    shape_VD: tuple[int, int],
    rank_TK: Tensor,
    out_TN: Tensor | None,
    score_grads_TK: Tensor | None,
    first_column: int = 0,
) -> None:
    (V, D), (T, K), P = shape_VD, rank_TK.shape, len(outboxes.each)
    row_TK = (rank_TK * T + torch.arange(T, device=rank_TK.device)[:, None]).clamp_(min=-1)
    seats = outboxes.table_P2[:, 1].tolist()
    for out, start, width, first, dtype in [
        (out_TN, 0, D, first_column, torch.bfloat16),
        (score_grads_TK, 2 * V * D, K, 0, torch.float32),
    ]:
        if out is not None:
            tables = [box[start:].view(dtype)[: V * width] for box in outboxes.each]
            ours = [x.view(P, V // P, width)[s, :T] for x, s in zip(tables, seats, strict=True)]
            rows_RN = torch.cat(ours).narrow(1, first, out.shape[1])
            combine(rows_RN, Routing(row_TK=row_TK), out.dtype, into_TD=out)


def _copies(*tensors: Tensor) -> list[Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def rows(x_RC: Tensor | Rows) -> TiedRows:
    return TiedRows(*(quantize(x_RC) if isinstance(x_RC, Tensor) else _copies(*x_RC)))


def weight(
    parts_ENC: Sequence[Tensor | Tiles], *, plain: bool = True, transposed: bool = False
) -> list[TiedTiles]:
    parts = [quantize_weight(part) if isinstance(part, Tensor) else part for part in parts_ENC]
    # As bytes, because autocast refuses to stack FP8.
    stripes = [part.values.view(torch.uint8).unflatten(1, (-1, BLOCK)) for part in parts]
    values = torch.stack(stripes, 2).view(E4M3).flatten(1, 3)
    scales = torch.stack([part.scales for part in parts], 2).flatten(1, 2)
    return [
        *([TiedTiles(values, scales)] if plain else []),
        *([TiedTiles(*_copies(values.mT, scales.mT))] if transposed else []),
    ]


def routed(x: TiedRows, routing: Routing, gather: bool) -> Tensor:
    """The rows that a GEMM reads, in fp32."""
    if gather and routing.slot_R is not None:
        return dequantize(x)[routing.slot_R // routing.top_k]
    return dequantize(x)


def expert_rows(routing: Routing, rows: Tensor) -> list[slice]:
    ends = [len(rows)] if routing.offs_E is None else routing.offs_E.tolist()
    return [slice(start, end) for start, end in pairwise([0, *ends])]


def product(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a @ b


def matmul(
    a_RC: TiedRows,
    w_ENC: TiedTiles,
    routing: Routing,
    dtype: torch.dtype,
    *,
    gather: bool = False,
    scatter: bool = False,
) -> Tensor:
    left_RC = routed(a_RC, routing, gather)
    out_RN = left_RC.new_zeros(len(left_RC), w_ENC.values.shape[1], dtype=dtype)
    for group, values, scales in zip(expert_rows(routing, left_RC), *w_ENC, strict=True):
        out_RN[group] = product(left_RC[group], dequantize(Tiles(values, scales)).mT)
    return out_RN[routing.row_TK[:, 0]] if scatter and routing.row_TK is not None else out_RN


def panels(b_RC: TiedRows, a_TN: TiedRows, routing: Routing) -> Panels:
    return Panels(*b_RC)


def weight_grad(
    a_TN: TiedRows,
    b_RC: Panels,
    routing: Routing,
    outs: Sequence[Tensor],
    *,
    flip: bool = False,
    accumulate: bool = False,
) -> None:
    operands = (routed(a_TN, routing, True), dequantize(b_RC))[:: -1 if flip else 1]
    for expert, group in enumerate(expert_rows(routing, operands[0])):
        padding = (0, (group.start - group.stop) % BLOCK)
        left, right = (dequantize(quantize(F.pad(x[group].mT, padding))) for x in operands)
        joined = product(left, right.mT).unflatten(0, (-1, len(outs), BLOCK))
        for out, grad in zip(outs, joined.unbind(1), strict=True):
            (out[expert].add_ if accumulate else out[expert].copy_)(grad.flatten(0, 1))


def _row_scores(routing: Routing, gating: Gating) -> tuple[Tensor | float, Tensor | float]:
    """Each row's factor before the expert, and after it."""
    if gating.scores_TK is None:
        return 1.0, 1.0
    scores_R1 = gating.scores_TK.flatten()[routing.slot_R, None]
    return (scores_R1, 1.0) if gating.score_before else (1.0, scores_R1)


def _activate(pre_RP: Tensor, routing: Routing, gating: Gating) -> tuple[Tensor, Tensor]:
    """The result before its score, and its slope at each pre-activation: [R, -1, inputs, turn]."""
    pre_RP = pre_RP.float() * _row_scores(routing, gating)[0]
    if gating.bias_EP is not None:
        for group, bias in zip(expert_rows(routing, pre_RP), gating.bias_EP, strict=True):
            pre_RP[group] += bias
    turn = 1 if gating.layout in (INTERLEAVED, UNGATED) else BLOCK
    inputs = pre_RP.unflatten(1, (-1, gating.inputs, turn)).unbind(2)
    hidden, *slopes = activated(gating.activation, *inputs)
    return hidden.flatten(1), torch.stack(slopes, 2)


def activate(pre_RP: Tensor, routing: Routing, gating: Gating) -> TiedRows:
    return rows(_activate(pre_RP, routing, gating)[0] * _row_scores(routing, gating)[1])


def activate_backward(
    grad_RH: Tensor,
    pre_RP: Tensor,
    routing: Routing,
    gating: Gating,
    partners_TD: tuple[TiedRows, TiedRows] | None,
) -> HiddenGrads:
    before, after = _row_scores(routing, gating)
    hidden_RH, slopes = _activate(pre_RP, routing, gating)
    grad_RH = grad_RH.float()
    grad_RP = ((grad_RH * after).unflatten(1, (-1, 1, slopes.shape[3])) * slopes).flatten(1)
    scores_TK = bias_EP = None
    if gating.scores_TK is not None:
        terms = grad_RP * pre_RP if gating.score_before else grad_RH * hidden_RH
        scores_TK = torch.zeros_like(gating.scores_TK)
        scores_TK.view(-1)[routing.slot_R] = terms.sum(1)
    if gating.bias_EP is not None:
        bias_EP = torch.stack([grad_RP[group].sum(0) for group in expert_rows(routing, grad_RP)])
    cast_RP = rows(grad_RP * before)
    if partners_TD is None:
        return HiddenGrads(cast_RP, None, None, scores_TK, bias_EP)
    hidden_panels = Panels(*quantize(hidden_RH * after))
    return HiddenGrads(cast_RP, Panels(*cast_RP), hidden_panels, scores_TK, bias_EP)


def _bias_shares(routing: Routing, bias: OutputBias) -> tuple[Tensor, Tensor]:
    """Whether each slot chose each expert, and how much of each expert's bias each token gets."""
    ends_E, row_TK = routing.offs_E, routing.row_TK
    assert ends_E is not None and row_TK is not None
    chosen_TKE = (F.pad(ends_E[:-1], (1, 0)) <= row_TK[..., None]) & (row_TK[..., None] < ends_E)
    scores_TK1 = 1.0 if bias.scores_TK is None else bias.scores_TK[..., None]
    return chosen_TKE, torch.where(chosen_TKE, scores_TK1, 0.0).sum(1)


def combine(
    rows_RD: Tensor,
    routing: Routing,
    dtype: torch.dtype,
    bias: OutputBias | None = None,
    into_TD: Tensor | None = None,
) -> Tensor:
    rows_RD, row_TK = F.pad(rows_RD, (0, 0, 0, 1)), routing.row_TK  # row -1 is zero
    assert row_TK is not None
    out_TD = rows_RD.new_zeros(len(row_TK), rows_RD.shape[1], dtype=torch.float32)
    # A gather, not a scatter-add: the order of the sum is fixed, so runs repeat bit for bit.
    for row_T in row_TK.unbind(1):
        out_TD += rows_RD[row_T]
    if bias:
        out_TD += product(_bias_shares(routing, bias)[1], bias.values_ED)
    return out_TD.to(dtype) if into_TD is None else into_TD.copy_(out_TD)


def output_bias_grads(grad_TD: Tensor | TiedRows, routing: Routing, bias: OutputBias) -> BiasGrads:
    chosen_TKE, shares_TE = _bias_shares(routing, bias)
    grad_TD = dequantize(grad_TD) if isinstance(grad_TD, TiedRows) else grad_TD.float()
    has_rows_T = chosen_TKE.flatten(1).any(1)  # or its gradient was not fetched
    grad_ED = product(shares_TE[has_rows_T].mT, grad_TD[has_rows_T])
    if bias.scores_TK is None:
        return BiasGrads(grad_ED, None)
    dots_TE = product(grad_TD, bias.values_ED.mT)
    return BiasGrads(grad_ED, torch.where(chosen_TKE, dots_TE[:, None], 0.0).sum(2))


def blocked(scales: Tensor, offs: Tensor | None, along_k: bool) -> Tensor:
    if offs is None:
        groups = list(scales) if scales.ndim == 3 else [scales]
    else:
        axis, bounds = int(along_k), [0, *offs.tolist()]
        check_offsets(offs, scales.shape[axis], "column" if along_k else "row")
        groups = [scales.narrow(axis, start, end - start) for start, end in pairwise(bounds)]
    out = scales.new_zeros(blocked_shape(scales.shape, offs, along_k))
    if out.numel():
        used = torch.cat([tiled(group) for group in groups])
        out.view(-1)[: len(used)] = used
    return out
