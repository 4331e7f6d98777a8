"""Three linears that read one input, such as q, k and v, with the backward pass of one.

So the input's gradient is one GEMM and no sum, and a narrow weight's does not leave most SMs idle.
M rows, C inputs, N the outputs of all three.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.interface import Backend
from ..backends.replay import replayed
from ..backends.shapes import Shapes
from ..compat import apply, arrived
from ..formats import BLOCK, RUN, Routing, TiedRows, TiedTiles, Tiles, empty_rows
from ..ops import stages
from ..ops.library import operator, runner
from ..ops.records import layout_of
from ..ops.stages import Factors, Matrix, Storage
from ..weights.projection import Projection
from . import backward
from .linear import check_linear, result_dtype
from .options import Options

_ONE_MATRIX, _ONE_GROUP = Storage(stacked=False), Routing()


class _Three(NamedTuple):
    first: Tensor
    second: Tensor
    third: Tensor


class _Weights(NamedTuple):
    first: Tensor | Tiles | None
    second: Tensor | Tiles | None
    third: Tensor | Tiles | None


class _Forward(NamedTuple):
    outs: _Three
    x_MC: TiedRows
    kept: TiedTiles | None


class _Saved(NamedTuple):
    x_MC: TiedRows | None  # for the weights' gradient
    kept: TiedTiles | None
    weights: _Weights  # if no cast is kept


class _Grads(NamedTuple):
    x_MC: Tensor | None
    weight_NC: Tensor | None


_SAVED, _NO_WEIGHTS = layout_of(_Saved), _Weights(None, None, None)


def can_join(widths: Sequence[int]) -> bool:
    """Each output's gradient has scales of its own, so no run may span two."""
    return all(width % RUN == 0 for width in widths[:-1]) and widths[-1] % BLOCK == 0


def _spans(widths: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """Of each linear's values along N, and of their scales."""
    end = 0
    for width in widths:
        start, end = end, end + width
        yield slice(start, end), slice(start // BLOCK, end // BLOCK)


def _stacked(weights: Any) -> Matrix:
    if isinstance(weights[0], Tiles):
        return Matrix(Tiles(*map(torch.cat, zip(*weights, strict=True))), None, None, _ONE_MATRIX)
    return Matrix(torch.cat(weights), None, None, _ONE_MATRIX)


def _side_by_side(backend: Backend, grads: _Three) -> TiedRows:
    widths = [grad.shape[1] for grad in grads]
    out_MN = TiedRows(*empty_rows(grads[0].shape[0], sum(widths), grads[0].device))
    for grad, (values, scales) in zip(grads, _spans(widths), strict=True):
        if not isinstance(backend, Shapes):
            own = TiedRows(out_MN.values[:, values], out_MN.scales[:, scales])
            backend.quantize_into(grad, None, own)
    return out_MN


@replayed
@operator
def joint_outputs(
    backend: Backend, x_MC: Tensor, weights: _Weights, dtype: torch.dtype, keeps_cast: bool
) -> _Forward:
    """A GEMM for each, so that each output is contiguous."""
    rows_MC, outs = backend.rows(x_MC), []
    w_1NC, kept = stages.cast_weight(backend, _stacked(weights), keeps_cast)
    widths = [(w.values if isinstance(w, Tiles) else w).shape[0] for w in weights]  # type: ignore[union-attr]
    for values, scales in _spans(widths):
        own = TiedTiles(w_1NC.values[:, values], w_1NC.scales[:, scales])
        outs.append(backend.matmul(rows_MC, own, _ONE_GROUP, dtype))
    return _Forward(_Three(*outs), rows_MC, kept)


@replayed
@operator
def joint_grads(
    backend: Backend, grads: _Three, saved: _Saved, x_dtype: torch.dtype | None, dtype: torch.dtype
) -> _Grads:
    grad_MN, (x_MC, kept, weights) = _side_by_side(backend, grads), saved
    grad_MC = grad_NC = None
    if x_dtype is not None:
        weight = _stacked(weights) if kept is None else Matrix(None, None, kept, _ONE_MATRIX)
        grad_MC = stages.input_grad(backend, grad_MN, weight, _ONE_GROUP, x_dtype)
    if x_MC is not None:  # it stays in rows, since it has the one scale a row that those need
        factors = Factors(x_MC, backend.panels(grad_MN, x_MC, _ONE_GROUP), _ONE_GROUP, True)
        grad_NC = stages.weight_grad(backend, factors, _ONE_MATRIX, dtype).first
    return _Grads(grad_MC, grad_NC)


class _Joint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], x_MC: Tensor, *parameters: Tensor) -> Any:
        weights, dtype, backend, keeps_cast = call
        run_on = runner(backend, rows_MC := arrived(x_MC))
        outs, cast_MC, kept = joint_outputs(run_on, rows_MC, weights, dtype, keeps_cast)
        trains = any([parameter.requires_grad for parameter in parameters])  # noqa: C419
        saved = _Saved(cast_MC if trains else None, kept, _NO_WEIGHTS if keeps_cast else weights)
        backward.save(ctx, saved, _SAVED)
        ctx.call = backend, x_MC.dtype if x_MC.requires_grad else None, parameters[0].dtype
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        backward.refuse_second_order()
        (backend, *dtypes), grads = ctx.call, _Three(*map(arrived, given))
        saved = backward.saved(ctx, _SAVED)
        grad_MC, grad_NC = joint_grads(runner(backend, *grads), grads, saved, *dtypes)
        widths = [grad.shape[1] for grad in grads]
        return None, grad_MC, *([None] * 3 if grad_NC is None else grad_NC.split(widths))


def joint_linears(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None], options: Options
) -> list[Tensor]:
    """`apply_linear` for each of three weights of one type and dtype, which it `can_join`."""
    for weight, bias in zip(weights, biases):  # noqa: B905
        check_linear(x, weight, bias)
    each, dtype = [Projection([w], _ONE_MATRIX, options.policy) for w in weights], result_dtype(x)
    keeps_cast = each[0].keeps_cast(torch.is_grad_enabled() and x.requires_grad)
    call = _Weights(*[own.matrix().first for own in each]), dtype, options.backend, keeps_cast
    outs = apply(_Joint, call, x.reshape(-1, x.shape[-1]), *weights)
    return [
        (out if bias is None else out + bias.to(dtype)).view(*x.shape[:-1], out.shape[1])
        for out, bias in zip(outs, biases)  # noqa: B905
    ]
