"""A softmax router's choice of experts, in one kernel each way.

T tokens, E experts, K experts per token.
"""

from typing import Any

import torch
from torch import Tensor

from ..backends.replay import replayed
from ..compat import apply, arrived
from ..ops import routers
from ..ops.library import runner
from .backward import refuse_second_order

_forward, _backward = replayed(routers.softmax_top_k), replayed(routers.softmax_top_k_grad)


class _Choice(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits_TE: Tensor, K: int, normalizes: bool, backend: str
    ) -> tuple[Tensor, Tensor]:
        scores_TK, ids_TK = _forward(runner(backend, logits_TE), logits_TE, K, normalizes)
        ctx.save_for_backward(logits_TE, ids_TK)
        ctx.call = normalizes, backend
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # or autograd would fill one for the ids
        return scores_TK, ids_TK

    @staticmethod
    def backward(ctx: Any, grad_TK: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        if grad_TK is None:
            return None, None, None, None
        (logits_TE, ids_TK), (normalizes, backend) = ctx.saved_tensors, ctx.call
        run_on = runner(backend, grad_TK := arrived(grad_TK))
        return _backward(run_on, logits_TE, grad_TK, ids_TK, normalizes), None, None, None


def softmax_top_k(
    logits_TE: Tensor, K: int, normalizes: bool, backend: str
) -> tuple[Tensor, Tensor]:
    """The scores, in the logits' dtype, and the ids. With `normalizes`, a token's add up to 1."""
    if not logits_TE.requires_grad:  # decoding is all host time
        return _forward(runner(backend, logits_TE), logits_TE, K, normalizes)
    return apply(_Choice, logits_TE, K, normalizes, backend)
