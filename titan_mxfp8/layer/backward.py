"""What the layers' backward passes share: saving records, and running in two halves.

A zero-bubble pipeline asks one autograd node twice: for its input's gradient, and later, with the
same output gradient, for its weights'. The first call leaves the second only its own GEMMs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..ops.records import Layout, flatten, unflatten

Grads = list[Tensor | None]
Result = Callable[[], Tensor]
WeightPass = Callable[[Sequence[bool]], Grads]  # takes whether each weight needs its gradient
# From the output's gradient, whether each input needs its gradient, and whether any weight does, to
# the inputs' gradients, which may be in flight, and the weight pass.
InputPass = Callable[[Any, Tensor, Sequence[bool], bool], tuple[Callable[[], Grads], WeightPass]]

_input_passes: list[None] = []  # not thread-local: autograd has threads of its own


@contextmanager
def _input_pass() -> Iterator[None]:
    _input_passes.append(None)
    try:
        yield
    finally:
        _input_passes.pop()


def serve_split_schedules() -> None:
    """Only a pipeline promises that the same gradient comes again. Others get no shortcut."""
    compat.wrap_input_passes(_input_pass)


def is_split() -> bool:
    """Whether the weights' gradients will be asked for in a pass of their own."""
    return not torch.compiler.is_compiling() and bool(_input_passes)


def packed(record: tuple[Any, ...], layout: Layout) -> tuple[list[Any], tuple[Any, ...]]:
    """Its tensors, and its other leaves. Inside a replayed pass, this costs nothing."""
    leaves = flatten(record, layout)
    return [leaves[i] for i in layout.tensors], tuple([leaves[i] for i in layout.others])


def unpacked(tensors: Sequence[Any], constants: Sequence[Any], layout: Layout) -> Any:
    leaves = list(tensors)
    for index, constant in zip(layout.others, constants):  # noqa: B905
        leaves.insert(index, constant)
    return unflatten(leaves, layout)


def save(ctx: Any, record: tuple[Any, ...], layout: Layout) -> None:
    tensors, ctx.constants = packed(record, layout)
    ctx.save_for_backward(*tensors)


def saved(ctx: Any, layout: Layout) -> Any:
    return unpacked(ctx.saved_tensors, ctx.constants, layout)


class _Swap(torch.autograd.Function):
    """Puts a layer's result in the place of its stand-in."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, result: Result) -> Tensor:
        return result()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def saving_early(node: Callable[[Result], Tensor], like: Tensor) -> Callable[[Result], Tensor]:
    """`node`, which saves a layer's tensors and then makes its result, of `like`'s shape.

    A recomputation stops at the last tensor that is saved. So under a checkpoint it runs now, and
    one element stands for the result until that exists.
    """
    if not compat.may_be_recomputed():
        return node
    stand_in = node(lambda: like.new_empty_strided(like.shape, (0, 0)))
    return lambda result: compat.apply(_Swap, stand_in, result)


def refuse_second_order() -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(
            "MXFP8 layers have no second derivative, so create_graph=True would give a wrong one. "
            "Leave the layers that it passes through in bf16, with mxfp8.exclude."
        )


def run(ctx: Any, grad: Tensor, inputs: int, input_pass: InputPass) -> tuple[Tensor | None, ...]:
    """For a function of one record, then so many inputs, then its weights."""
    needs, weight_needs = ctx.needs_input_grad[1 : 1 + inputs], ctx.needs_input_grad[1 + inputs :]
    is_eager, has_weights = not torch.compiler.is_compiling(), any(weight_needs)
    if is_eager:
        refuse_second_order()
        if weight_pass := vars(ctx).pop("weight_pass", None):
            return None, *[None] * inputs, *weight_pass(weight_needs)
    input_grads, weight_pass = input_pass(ctx, compat.arrived(grad), needs, has_weights)
    weight_grads: Grads = [None] * len(weight_needs)
    if has_weights and is_split():
        ctx.weight_pass = weight_pass
    elif has_weights:
        weight_grads = weight_pass(weight_needs)
    return None, *input_grads(), *weight_grads
