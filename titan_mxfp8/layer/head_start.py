"""The backward pass's first GEMM needs no tokens. So a recomputation runs it while they travel.

V visitors, K experts per token, R routed rows, D model width, H hidden width.
"""

from torch import Tensor

from .. import compat
from ..backends.interface import Backend
from ..exchange.interface import InFlight
from ..formats import Routing, TiedRows
from ..ops.stages import Matrix
from . import passes

# The output's gradient as it arrived, and what has been made of it.
Received = tuple[Tensor | TiedRows, passes.RowGrads | None]


class HeadStart:
    """Shared by one call's forward pass, its recomputation and its backward pass."""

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
