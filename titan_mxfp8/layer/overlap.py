"""Work that the backward pass moves beside its transfers.

V visitors, K experts per token, R routed rows, D model width, H hidden width.
"""

from typing import Any

import torch
from torch import Tensor

from .. import compat
from ..backends.interface import Backend
from ..exchange.interface import Grads, InFlight
from ..formats import Routing, TiedRows
from ..ops.stages import Matrix
from . import passes

# The output's gradient as it arrived, and what has been made of it.
Received = tuple[Tensor | TiedRows, passes.RowGrads | None]
Pending = list[InFlight[Grads]]


class HeadStart:
    """The backward pass's first GEMM needs no tokens, so a recomputation runs it while they travel.

    One call's forward pass, its recomputation and its backward pass share this.
    """

    def __init__(self) -> None:
        self._routing: Routing | None = None
        self._arrive: InFlight[Tensor | TiedRows] | None = None
        self._made: Received | None = None

    def keep(self, routing: Routing) -> None:
        """From the forward pass, all that the GEMM reads: of the inverse, only K."""
        assert routing.row_TK is not None
        with compat.hidden_from_modes():
            self._routing = routing._replace(row_TK=routing.row_TK.new_empty(0, routing.top_k))

    def expect(self, arrive: InFlight[Tensor | TiedRows]) -> InFlight[Received]:
        """From the backward pass, before it asks for the saved tensors."""
        self._arrive, self._made = arrive, None
        return self._take

    def run(self, backend: Backend, down: Matrix) -> None:
        """Does nothing unless this layer's own backward pass caused the recomputation."""
        if self._arrive is None or self._routing is None:
            return
        received_VD, self._arrive = self._arrive(), None
        self._made = received_VD, passes.row_grads(backend, received_VD, down, self._routing)

    def _take(self) -> Received:
        arrive, made, self._arrive, self._made = self._arrive, self._made, None, None
        return made or (arrive(), None)  # type: ignore[misc]


def expect(head_start: HeadStart | None, arrive: InFlight[Tensor | TiedRows]) -> InFlight[Received]:
    return (lambda: (arrive(), None)) if head_start is None else head_start.expect(arrive)


def wait_late(
    x_TD: Tensor, scores_TK: Tensor | None
) -> tuple[Pending, tuple[Tensor, Tensor | None]]:
    """Puts the wait for these inputs' gradients behind the backward pass of all that follows.

    Autograd runs older nodes later. The layer's node takes the two stand-ins for its inputs, gives
    them no gradients, and leaves the real ones in the list.
    """
    pending: Pending = []
    empty = compat.apply(_Wait, pending, x_TD, scores_TK)
    return pending, (empty, empty if scores_TK is not None and scores_TK.requires_grad else None)


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pending: Pending, x_TD: Tensor, _: Any) -> Tensor:
        ctx.pending = pending
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=x_TD.device)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        return None, *(ctx.pending.pop()() if ctx.pending else (None, None))
