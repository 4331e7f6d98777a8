"""The stages of the expert layer. A linear is its first GEMM alone.

T tokens, K experts per token, R routed rows, E experts, D model width, H hidden width,
P pre-activations of a row, N and C the outputs and inputs of a projection.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.interface import Backend
from ..formats import (
    BLOCK,
    BiasGrads,
    Gating,
    HiddenGrads,
    OutputBias,
    Panels,
    Routing,
    Rows,
    TiedRows,
    TiedTiles,
    Tiles,
)
from .library import operator


class Storage(NamedTuple):
    """How a projection's weight lies in its parameters. Each is [E, N, C], or [N, C]."""

    parts: int = 1  # 2 for gate and up, which a GEMM takes in turns of 32 rows
    fused: bool = False  # both parts are halves of one parameter
    flipped: bool = False  # its one part is [E, C, N]
    stacked: bool = True  # it has the axis E


class Matrix(NamedTuple):
    """A projection's weight: its parameters, or the cast that was kept for the backward pass."""

    first: Tensor | Tiles | None
    second: Tensor | Tiles | None
    kept: TiedTiles | None
    storage: Storage


class Casts(NamedTuple):
    forward: TiedTiles  # [E, N, C]
    backward: TiedTiles | None  # [E, C, N]


class Gradient(NamedTuple):
    """Of a `Matrix`'s parameters."""

    first: Tensor
    second: Tensor | None


def _parts(first: Any, second: Any, storage: Storage) -> list[Any]:
    """Tensors or tiles as the backend takes them: [E, N, C] each."""
    parts = [first] if second is None else [first, second]
    if storage.stacked and not storage.fused:
        return parts

    def split(x: Tensor) -> Sequence[Tensor]:
        x = x if storage.stacked else x[None]
        return x.chunk(2, 1) if storage.fused else [x]

    return [
        piece
        for part in parts
        for piece in (split(part) if isinstance(part, Tensor) else map(Tiles, *map(split, part)))
    ]


def _cast(backend: Backend, weight: Matrix, forward: bool, backward: bool) -> list[TiedTiles]:
    parts = _parts(weight.first, weight.second, weight.storage)
    if weight.storage.flipped:  # tiles serve both directions, so no copy is transposed
        return backend.weight(parts, plain=backward, transposed=forward)[::-1]
    return backend.weight(parts, plain=forward, transposed=backward)


def transposed(backend: Backend, weight: Matrix) -> TiedTiles:
    """Cast inside the op that needs it, or a compiler would do so early and save the result."""
    return weight.kept or _cast(backend, weight, False, True)[0]


def _narrowed(w: Any, axis: int, start: int, stop: int) -> Any:
    if isinstance(w, Tiles | TiedTiles):
        scales = _narrowed(w.scales, axis, start // BLOCK, stop // BLOCK)
        return type(w)(_narrowed(w.values, axis, start, stop), scales)
    return None if w is None else w.narrow(axis, start, stop - start)


def cast_piece(cast_ENC: TiedTiles, start: int, stop: int) -> TiedTiles:
    """What a GEMM needs for these columns of its result."""
    return TiedTiles(*[x.contiguous() for x in _narrowed(cast_ENC, -2, start, stop)])


def piece(weight: Matrix, start: int, stop: int, backward: bool) -> Matrix:
    """`cast_piece` before the cast. Scales are tied along the other axis, so they stay the same."""
    axis = -1 if backward != weight.storage.flipped else -2
    first, second = [_narrowed(w, axis, start, stop) for w in (weight.first, weight.second)]
    kept = weight.kept and cast_piece(weight.kept, start, stop)
    return Matrix(first, second, kept, weight.storage)


def summed(
    backend: Backend,
    a_RC: TiedRows,
    w_ENC: TiedTiles,
    routing: Routing,
    dtype: torch.dtype,
    bias: OutputBias | None = None,
    into_TN: Tensor | None = None,
) -> Tensor:
    """A GEMM, and the sum over each token's experts."""
    if routing.row_TK is None:
        return backend.matmul(a_RC, w_ENC, routing, dtype)
    has_one_row_a_token = routing.row_TK.shape == (a_RC.values.shape[0], 1)
    if has_one_row_a_token and bias is None and into_TN is None:
        return backend.matmul(a_RC, w_ENC, routing, dtype, scatter=True)
    rows_RN = backend.matmul(a_RC, w_ENC, routing, torch.bfloat16)
    return backend.combine(rows_RN, routing, dtype, bias, into_TN)


@operator
def quantize(backend: Backend, x: Tensor) -> Rows:
    return backend.quantize(x)


@operator
def blocked_scales(backend: Backend, scales: Tensor, offs: Tensor | None, along_k: bool) -> Tensor:
    offs = None if offs is None else offs.contiguous()
    return backend.blocked(scales.view(torch.uint8), offs, along_k).view(scales.dtype)


@operator
def cast_rows(backend: Backend, x_TD: Tensor | Rows) -> TiedRows:
    return backend.rows(x_TD)


@operator
def cast_weight(backend: Backend, weight: Matrix, both_ways: bool) -> Casts:
    forward, *backward = _cast(backend, weight, True, both_ways)
    return Casts(forward, backward[0] if both_ways else None)


@operator
def route(backend: Backend, ids_TK: Tensor, num_experts: int, num_rows: int | None) -> Routing:
    return backend.route(ids_TK, num_experts, num_rows)


@operator
def project(
    backend: Backend, tokens_TC: TiedRows, w_ENC: TiedTiles, routing: Routing, dtype: torch.dtype
) -> Tensor:
    """From tokens to rows: gate and up, or a linear."""
    if routing.slot_R is None and routing.offs_E is not None:  # the user's own
        backend.check_offsets(routing.offs_E, tokens_TC.values.shape[0])
    return backend.matmul(tokens_TC, w_ENC, routing, dtype, gather=True)


@operator
def activate(backend: Backend, pre_RP: Tensor, routing: Routing, gating: Gating) -> TiedRows:
    return backend.activate(pre_RP, routing, gating)


@operator
def down(
    backend: Backend, hidden_RH: TiedRows, w_EDH: TiedTiles, routing: Routing, dtype: torch.dtype
) -> Tensor:
    """From rows back to tokens."""
    return summed(backend, hidden_RH, w_EDH, routing, dtype)


@operator
def biased_down(
    backend: Backend,
    hidden_RH: TiedRows,
    w_EDH: TiedTiles,
    routing: Routing,
    dtype: torch.dtype,
    bias: OutputBias,
) -> Tensor:
    return summed(backend, hidden_RH, w_EDH, routing, dtype, bias)


@operator
def down_bias_grads(
    backend: Backend, grad_TD: Tensor | TiedRows, routing: Routing, bias: OutputBias
) -> BiasGrads:
    return backend.output_bias_grads(grad_TD, routing, bias)


@operator
def activation_grads(
    backend: Backend,
    grad_RH: Tensor,
    pre_RP: Tensor,
    routing: Routing,
    gating: Gating,
    tokens_TD: TiedRows | None,
    grad_TD: TiedRows | None,
) -> HiddenGrads:
    """Back through `activate`. Given the layer's tokens and gradient, it makes the panels too."""
    partners_TD = None if tokens_TD is None or grad_TD is None else (tokens_TD, grad_TD)
    return backend.activate_backward(grad_RH, pre_RP, routing, gating, partners_TD)


@operator
def input_grad(
    backend: Backend, grad_RN: TiedRows, weight: Matrix, routing: Routing, dtype: torch.dtype
) -> Tensor:
    """Back through `project`."""
    return summed(backend, grad_RN, transposed(backend, weight), routing, dtype)


@operator
def rows_grad(
    backend: Backend, grad_TN: TiedRows, weight: Matrix, routing: Routing, dtype: torch.dtype
) -> Tensor:
    """Back through `down`."""
    return backend.matmul(grad_TN, transposed(backend, weight), routing, dtype, gather=True)


@operator
def panels(backend: Backend, b_RC: TiedRows, a_TN: TiedRows, routing: Routing) -> Panels:
    return backend.panels(b_RC, a_TN, routing)


class Factors(NamedTuple):
    """A weight's gradient is the product of its input's rows and its output's gradient."""

    rows: TiedRows  # one of the two, by token
    panels: Panels  # the other, by row
    routing: Routing
    rows_are_inputs: bool


def write_weight_grad(
    backend: Backend, factors: Factors, storage: Storage, outs: Sequence[Any], accumulate: bool
) -> None:
    parts = _parts(outs[0], outs[1] if len(outs) > 1 else None, storage)
    flip = factors.rows_are_inputs != storage.flipped
    backend.weight_grad(*factors[:3], parts, flip=flip, accumulate=accumulate)


@operator
def weight_grad(
    backend: Backend, factors: Factors, storage: Storage, dtype: torch.dtype
) -> Gradient:
    values, count = factors.rows.values, 1 if storage.fused else storage.parts
    shape = [values.shape[1], factors.panels.values.shape[1] // count]
    shape = shape[::-1] if factors.rows_are_inputs != storage.flipped else shape
    shape = [factors.routing.experts, *shape] if storage.stacked else shape
    outs = [values.new_empty(*shape, dtype=dtype) for _ in range(count)]
    write_weight_grad(backend, factors, storage, outs, accumulate=False)
    return Gradient(outs[0], outs[1] if count > 1 else None)
