"""The forward and backward passes of the expert layer on one device, each as one op.

T tokens, K experts per token, R routed rows, E experts, D model width, H hidden width.
routed.py makes them differentiable and puts the exchange between ranks around them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ..backends import select
from ..backends.interface import MX, Backend, Gating, Routing
from . import output_bias
from .library import operator
from .operands import flatten, grad_to_add_to, one_group, unflatten, weight_data


@dataclass(frozen=True)
class Options:
    score_before_experts: bool = False
    # gpt-oss: the clamp of its SwiGLU. Its fused weight alternates gate and up, row by row.
    swiglu_limit: float | None = None
    backend: str = "auto"
    # Save the cast weights for backward. Under FSDP that would undo resharding, so cast again.
    keep_weights: bool = True
    # Let the GEMM add to an existing fp32 `.grad`. Wrong under `torch.autograd.grad`.
    add_to_grad: bool = False
    # What tokens and output gradients travel in between ranks: "mxfp8" or "bf16".
    dispatch: str = "mxfp8"

    def for_grad_mode(self) -> "Options":
        """An autograd function cannot tell from the inside that no backward pass will follow."""
        return self if torch.is_grad_enabled() else replace(self, keep_weights=False)


class Weights(NamedTuple):
    gate: Tensor  # [E, H, D], or gate and up in one, [E, 2H, D]
    up: Tensor | None
    down: Tensor  # [E, D, H]
    gate_up_bias: Tensor | None = None  # [E, 2H]; both biases go with `swiglu_limit`
    down_bias: Tensor | None = None  # [E, D]


def _parts(weights: Sequence[Tensor | MX], limit: float | None) -> list[Tensor | MX]:
    """Gate and up as the backend joins them. A fused weight is two halves, but for gpt-oss's."""
    if len(weights) == 2 or limit is not None:
        return list(weights)
    if isinstance(fused := weights[0], MX):
        return list(map(MX, fused.values.chunk(2, 1), fused.scales.chunk(2, 1)))
    return list(fused.chunk(2, 1))


def _project(backend: Backend, a: MX, w: MX, routing: Routing, dtype: torch.dtype) -> Tensor:
    """The GEMM that ends a pass, and the sum over each token's experts."""
    if routing.row_TK is None:
        return backend.matmul(a, w, routing, dtype)
    if routing.row_TK.shape == (a.values.shape[0], 1):  # one row a token, so nothing to sum
        return backend.matmul(a, w, routing, dtype, scatter=True)
    return backend.combine(backend.matmul(a, w, routing, torch.bfloat16), routing.row_TK, dtype)


def _fake_forward(  # type: ignore[no-untyped-def]
    x, x_scales, scores, ids, weights, weight_scales, bias, num_rows, dtype, *options
):
    E, D, H = weights[-1].shape
    R = x.shape[0] if ids is None else ids.numel() if num_rows is None else num_rows
    indices = [(E,)] if ids is None else [(E,), (R,), ids.shape]
    out = [x.new_empty(x.shape, dtype=dtype), x.new_empty((R, 2 * H), dtype=torch.bfloat16)]
    out += MX.empty(x.shape, x.device)
    out += [x.new_empty(shape, dtype=torch.int32) for shape in indices]
    for shape in ((E, D, 2 * H), (E, H, D)) if options[-1] else ():
        out += MX.empty(shape, x.device, tiles=True)
    return out


@operator("experts", _fake_forward)
def _forward(
    x: Tensor,
    x_scales: Tensor | None,
    scores: Tensor | None,
    ids: Tensor | None,
    weights: list[Tensor],
    weight_scales: list[Tensor | None],
    bias: Tensor | None,
    num_rows: int | None,
    dtype: torch.dtype,
    score_before: bool,
    limit: float | None,
    backend_choice: str,
    keep_weights: bool,
) -> list[Tensor]:
    """Returns the output, the pre-activation, the tokens, the routing, and any kept weights."""
    backend = select(x.device, backend_choice)
    *gate_up, down = map(unflatten, weights, weight_scales)
    w_gate_up, *kept_gate_up = backend.weight(_parts(gate_up, limit), transposed=keep_weights)
    w_down, *kept_down = backend.weight([down], transposed=keep_weights)
    routing = one_group(x) if ids is None else backend.route(ids, weights[0].shape[0], num_rows)
    tokens_TD = backend.rows(unflatten(x, x_scales))
    pre_R2H = backend.matmul(tokens_TD, w_gate_up, routing, torch.bfloat16, gather=True)
    del w_gate_up
    hidden_RH = backend.swiglu(pre_R2H, routing, Gating(scores, score_before, limit, bias))
    return [
        _project(backend, hidden_RH, w_down, routing, dtype),
        pre_R2H,
        *tokens_TD,
        *(index for index in routing if index is not None),
        *chain(*kept_gate_up, *kept_down),
    ]


def _backward_into(
    grad_TD: Tensor | MX,
    saved: Sequence[Tensor],
    gating: Gating,
    weights: Sequence[Tensor | MX],
    backend_choice: str,
    x_dtype: torch.dtype | None,
    weight_grads: Sequence[Tensor | None],
    accumulate: bool,
) -> list[Tensor | None]:
    """Writes the weights' gradients, and returns those of the input, the scores and the bias."""
    pre_R2H, values, scales, *rest = saved
    backend = select(pre_R2H.device, backend_choice)
    indices = 1 if gating.scores_TK is None else 3
    tokens_TD, routing, kept = MX(values, scales), Routing(*rest[:indices]), rest[indices:]
    *gate_up_grads, down_grad = weight_grads
    recast = partial(backend.weight, plain=False, transposed=True)
    weight_grad = partial(backend.weight_grad, accumulate=accumulate)

    grad_TD = backend.rows(grad_TD)
    w = MX(*kept[2:]) if kept else recast(weights[-1:])[0]
    grad_RH = backend.matmul(grad_TD, w, routing, torch.bfloat16, gather=True)
    partners = None if all(g is None for g in weight_grads) else (tokens_TD, grad_TD)
    grads = backend.swiglu_backward(grad_RH, pre_R2H, routing, gating, partners)
    del grad_RH, w
    if grads.factors and down_grad is not None:
        weight_grad(grad_TD, grads.factors[1], routing, [down_grad])
    if grads.factors and gate_up_grads[0] is not None:
        outs: Any = _parts(gate_up_grads, gating.limit)  # type: ignore[arg-type]
        weight_grad(tokens_TD, grads.factors[0], routing, outs, flip=True)
    grads = grads._replace(factors=None)
    grad_x = None
    if x_dtype is not None:
        w = MX(*kept[:2]) if kept else recast(_parts(weights[:-1], gating.limit))[0]
        grad_x = _project(backend, grads.pre_R2H, w, routing, x_dtype)
    return [grad_x, grads.scores_TK, grads.bias_E2H]


def _empty_grads(weights: Sequence[Tensor], dtypes: Sequence[torch.dtype | None]) -> list[Tensor]:
    """Gate and up share a GEMM, so `dtypes` has one entry for them and one for down."""
    each = [dtypes[0]] * (len(weights) - 1) + [dtypes[1]]
    return [w.new_empty(w.shape if d else 0, dtype=d) for w, d in zip(weights, each, strict=True)]


def _fake_backward(  # type: ignore[no-untyped-def]
    grad, grad_scales, scores, bias, weights, x_dtype, gate_up_dtype, down_dtype, *rest
):
    return [
        grad.new_empty(grad.shape, dtype=x_dtype) if x_dtype else grad.new_empty(0),
        *(grad.new_empty(0) if t is None else t.new_empty(t.shape) for t in (scores, bias)),
        *_empty_grads(weights, (gate_up_dtype, down_dtype)),
    ]


@operator("experts_backward", _fake_backward)
def _backward(
    grad: Tensor,
    grad_scales: Tensor | None,
    scores: Tensor | None,
    bias: Tensor | None,
    weights: list[Tensor],
    x_dtype: torch.dtype | None,
    gate_up_dtype: torch.dtype | None,
    down_dtype: torch.dtype | None,
    weight_scales: list[Tensor | None],
    saved: list[Tensor],
    score_before: bool,
    limit: float | None,
    backend_choice: str,
) -> list[Tensor]:
    """A dtype of None skips that gradient, and an empty tensor stands for it."""
    weight_grads = _empty_grads(weights, (gate_up_dtype, down_dtype))
    grads = _backward_into(
        unflatten(grad, grad_scales),
        saved,
        Gating(scores, score_before, limit, bias),
        list(map(unflatten, weights, weight_scales)),
        backend_choice,
        x_dtype,
        [g if g.numel() else None for g in weight_grads],
        accumulate=False,
    )
    return [*(grad.new_empty(0) if g is None else g for g in grads), *weight_grads]


def _matrices(weights: Weights) -> tuple[list[Tensor], list[Tensor | None]]:
    pairs = [flatten(weight_data(w)) for w in weights[:3] if w is not None]
    return [data for data, _ in pairs], [scales for _, scales in pairs]


def _fp32(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()


def forward(
    x_TD: Tensor | MX,
    scores_TK: Tensor | None,
    ids_TK: Tensor | None,
    weights: Weights,
    options: Options,
    dtype: torch.dtype,
    num_rows: int | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """The layer's output in `dtype`, and the tensors to hand to `backward`.

    With no scores and no ids it is a dense FFN: one expert that takes every token. With
    `num_rows`, an id of -1 drops its slot, and exactly that many slots must remain.
    """
    out_TD, *saved = _forward(
        *flatten(x_TD),
        _fp32(scores_TK),
        ids_TK,
        *_matrices(weights),
        _fp32(weights.gate_up_bias),
        num_rows,
        dtype,
        options.score_before_experts,
        options.swiglu_limit,
        options.backend,
        options.keep_weights,
    )
    if weights.down_bias is not None and scores_TK is not None and ids_TK is not None:
        choices = scores_TK, ids_TK, options.score_before_experts
        out_TD = output_bias.forward(out_TD, weights.down_bias, *choices)
    return out_TD, saved


def backward(
    grad_TD: Tensor | MX,
    saved: Sequence[Tensor],
    scores_TK: Tensor | None,
    ids_TK: Tensor | None,
    weights: Weights,
    options: Options,
    *,
    x_dtype: torch.dtype | None,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """The gradients of the input (in `x_dtype`, if any), the scores, and each of `weights`.

    `needs` has one flag for each of `weights`. The scores' gradient is fp32.
    """
    matrices = [w for w in weights[:3] if w is not None]
    data, scales = _matrices(weights)
    scores_TK, bias = _fp32(scores_TK), _fp32(weights.gate_up_bias)
    score_before, limit = options.score_before_experts, options.swiglu_limit
    wanted = [needed for w, needed in zip(weights[:3], needs, strict=False) if w is not None]
    targets = (
        [grad_to_add_to(w) for w in matrices] if options.add_to_grad and all(wanted) else [None]
    )
    if all(target is not None for target in targets):
        grad_x, grad_scores, grad_bias = _backward_into(
            grad_TD,
            saved,
            Gating(scores_TK, score_before, limit, bias),
            list(map(unflatten, data, scales)),
            options.backend,
            x_dtype,
            targets,
            accumulate=True,
        )
        grad_gate = grad_up = grad_down = None
    else:
        grad_x, grad_scores, grad_bias, grad_gate, *others, grad_down = _backward(
            *flatten(grad_TD),
            scores_TK,
            bias,
            data,
            x_dtype,
            weights.gate.dtype if needs[0] or needs[1] else None,
            weights.down.dtype if needs[2] else None,
            scales,
            list(saved),
            score_before,
            limit,
            options.backend,
        )
        grad_up = others[0] if others else None

    grad_down_bias = None
    if weights.down_bias is not None and scores_TK is not None and ids_TK is not None:
        choices = scores_TK, ids_TK, score_before
        grad_down_bias, share_TK = output_bias.backward(grad_TD, weights.down_bias, *choices)
        grad_scores = share_TK + cast(Tensor, grad_scores)
    grads = (grad_gate, grad_up, grad_down, grad_bias, grad_down_bias)
    return (
        None if x_dtype is None else grad_x,
        None if scores_TK is None else grad_scores,
        *(grad if needed else None for grad, needed in zip(grads, needs, strict=True)),
    )
