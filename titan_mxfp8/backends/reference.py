"""Exact MXFP8 in plain PyTorch: quantize, dequantize, multiply. The oracle for the other backends.

interface.py documents each function and the shape suffixes.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .interface import BLOCK, MX, Gating, Routing, SwigluGrads

GPT_OSS_ALPHA = 1.702


def _scale_bytes(amax: Tensor) -> Tensor:
    """The smallest power of two not below amax / 448, and 255 for NaN or Inf."""
    # 448 is 1.75 * 2^8, so a mantissa above 1.75 must carry into the exponent.
    exponent = ((amax.view(torch.int32) + 0x1FFFFF) >> 23) - 8
    return exponent.clamp_(min=0).masked_fill_(~amax.isfinite(), 255).to(torch.uint8)


def _to_float(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu).float()


def _cast(blocks: Tensor, dims: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    scales = _scale_bytes(blocks.abs().amax(dims, keepdim=True))
    values = (blocks / _to_float(scales)).nan_to_num_(nan=torch.nan)  # one NaN, of one sign
    return values.to(torch.float8_e4m3fn), scales.squeeze(dims)


def dequantize(x: MX, dtype: torch.dtype = torch.float32) -> Tensor:
    """Of weights too."""
    scales = _to_float(x.scales)
    if x.scales.shape[:-1] != x.values.shape[:-1]:
        scales = scales.repeat_interleave(BLOCK, -2)
    return (x.values.float().unflatten(-1, (-1, BLOCK)) * scales[..., None]).flatten(-2).to(dtype)


def quantize(x: Tensor) -> MX:
    values, scales = _cast(x.float().contiguous().unflatten(-1, (-1, BLOCK)), (-1,))
    return MX(values.flatten(-2), scales)


def quantize_into(x_TD: Tensor, row_TK: Tensor | None, out_RD: MX) -> None:
    if row_TK is None:
        row_TK = torch.arange(len(x_TD), device=x_TD.device)[:, None]
    token, choice = (row_TK >= 0).nonzero(as_tuple=True)
    for source, target in zip(quantize(x_TD), out_RD, strict=True):
        target.view(torch.uint8)[row_TK[token, choice]] = source.view(torch.uint8)[token]


def quantize_weight(w_ENC: Tensor) -> MX:
    tiles = w_ENC.bfloat16().float().contiguous().unflatten(2, (-1, BLOCK))
    values, scales = _cast(tiles.unflatten(1, (-1, BLOCK)), (2, 4))
    return MX(values.view(w_ENC.shape), scales)


def route(ids_TK: Tensor, num_experts: int, num_rows: int | None = None) -> Routing:
    ids = ids_TK.flatten().long()
    wrong = ids[(ids < (0 if num_rows is None else -1)) | (ids >= num_experts)]
    if len(wrong):
        raise ValueError(f"expert ids must be in [0, {num_experts}), but one is {wrong[0].item()}")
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


def rows(x_RC: Tensor | MX) -> MX:
    if isinstance(x_RC, Tensor):
        return quantize(x_RC)
    return MX(*(part.clone(memory_format=torch.contiguous_format) for part in x_RC))


def weight(
    parts_ENC: Sequence[Tensor | MX], *, plain: bool = True, transposed: bool = False
) -> list[MX]:
    parts = [part if isinstance(part, MX) else quantize_weight(part) for part in parts_ENC]
    # As bytes, because autocast refuses to stack FP8.
    stripes = [part.values.view(torch.uint8).unflatten(1, (-1, BLOCK)) for part in parts]
    values = torch.stack(stripes, 2).view(torch.float8_e4m3fn).flatten(1, 3)
    scales = torch.stack([part.scales for part in parts], 2).flatten(1, 2)
    return [
        *([MX(values, scales)] if plain else []),
        *([rows(MX(values.mT, scales.mT))] if transposed else []),
    ]


def routed(x: MX, routing: Routing, gather: bool) -> Tensor:
    """The rows that a GEMM reads, in fp32."""
    if gather and routing.slot_R is not None:
        return dequantize(x)[routing.slot_R // routing.top_k]
    return dequantize(x)


def _groups(offs_E: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise([0, *offs_E.tolist()])]


def _product(a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return a @ b


def matmul(
    a_RC: MX,
    w_ENC: MX,
    routing: Routing,
    dtype: torch.dtype,
    *,
    gather: bool = False,
    scatter: bool = False,
) -> Tensor:
    left_RC = routed(a_RC, routing, gather)
    out_RN = left_RC.new_zeros(len(left_RC), w_ENC.values.shape[1], dtype=dtype)
    for group, values, scales in zip(_groups(routing.offs_E), *w_ENC, strict=True):
        out_RN[group] = _product(left_RC[group], dequantize(MX(values, scales)).mT)
    return out_RN[routing.row_TK[:, 0]] if scatter and routing.row_TK is not None else out_RN


def weight_grad(
    a_TN: MX,
    b_RC: MX,
    routing: Routing,
    outs: Sequence[Tensor],
    *,
    flip: bool = False,
    accumulate: bool = False,
) -> None:
    operands = (routed(a_TN, routing, True), dequantize(b_RC))[:: -1 if flip else 1]
    for expert, group in enumerate(_groups(routing.offs_E)):
        padding = (0, (group.start - group.stop) % BLOCK)
        left, right = (dequantize(quantize(F.pad(x[group].mT, padding))) for x in operands)
        joined = _product(left, right.mT).unflatten(0, (-1, len(outs), BLOCK))
        for out, grad in zip(outs, joined.unbind(1), strict=True):
            (out[expert].add_ if accumulate else out[expert].copy_)(grad.flatten(0, 1))


def _row_scores(routing: Routing, gating: Gating) -> tuple[Tensor | float, Tensor | float]:
    """Each row's factor before the expert, and after it."""
    if gating.scores_TK is None:
        return 1.0, 1.0
    scores_R1 = gating.scores_TK.flatten()[routing.slot_R, None]
    return (scores_R1, 1.0) if gating.score_before else (1.0, scores_R1)


def _activate(pre_R2H: Tensor, routing: Routing, gating: Gating) -> tuple[Tensor, Tensor]:
    """SwiGLU before its score, and its slope at each pre-activation, shaped [R, -1, 2, stride]."""
    pre_R2H = pre_R2H.float() * _row_scores(routing, gating)[0]
    if gating.bias_E2H is not None:
        for group, bias in zip(_groups(routing.offs_E), gating.bias_E2H, strict=True):
            pre_R2H[group] += bias
    limit = gating.limit
    gate, up = pre_R2H.unflatten(1, (-1, 2, BLOCK if limit is None else 1)).unbind(2)
    alpha, gate_live, up_live = 1.0, 1.0, 1.0  # type: tuple[float, Tensor | float, Tensor | float]
    if limit is not None:
        alpha, gate_live, up_live = GPT_OSS_ALPHA, gate <= limit, up.abs() <= limit
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
    sigmoid = torch.sigmoid(alpha * gate)
    silu = gate * sigmoid
    gate_slope = up * (sigmoid + alpha * silu * (1 - sigmoid))
    return (silu * up).flatten(1), torch.stack([gate_slope * gate_live, silu * up_live], 2)


def swiglu(pre_R2H: Tensor, routing: Routing, gating: Gating) -> MX:
    return quantize(_activate(pre_R2H, routing, gating)[0] * _row_scores(routing, gating)[1])


def swiglu_backward(
    grad_RH: Tensor,
    pre_R2H: Tensor,
    routing: Routing,
    gating: Gating,
    partners_TD: tuple[MX, MX] | None,
) -> SwigluGrads:
    before, after = _row_scores(routing, gating)
    hidden_RH, slopes = _activate(pre_R2H, routing, gating)
    grad_RH = grad_RH.float()
    grad_R2H = ((grad_RH * after).unflatten(1, (-1, 1, slopes.shape[3])) * slopes).flatten(1)
    scores_TK = bias_E2H = None
    if gating.scores_TK is not None:
        terms = grad_R2H * pre_R2H if gating.score_before else grad_RH * hidden_RH
        scores_TK = torch.zeros_like(gating.scores_TK)
        scores_TK.view(-1)[routing.slot_R] = terms.sum(1)
    if gating.bias_E2H is not None:
        bias_E2H = torch.stack([grad_R2H[group].sum(0) for group in _groups(routing.offs_E)])
    cast_R2H = quantize(grad_R2H * before)
    factors = partners_TD and (cast_R2H, quantize(hidden_RH * after))
    return SwigluGrads(cast_R2H, factors, scores_TK, bias_E2H)


def combine(rows_RD: Tensor, row_TK: Tensor, dtype: torch.dtype) -> Tensor:
    rows_RD = F.pad(rows_RD, (0, 0, 0, 1))  # row -1 is zero
    out_TD = rows_RD.new_zeros(len(row_TK), rows_RD.shape[1], dtype=torch.float32)
    # A gather, not a scatter-add: the order of the sum is fixed, so runs repeat bit for bit.
    for row_T in row_TK.unbind(1):
        out_TD += rows_RD[row_T]
    return out_TD.to(dtype)
