"""How tokens reach their experts, and how the results come back.

T tokens of this rank, V visitors (the tokens that its experts serve), K experts per token,
D model width, N columns of a piece.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from ..formats import TiedRows

T = TypeVar("T")
InFlight = Callable[[], T]  # call it once, as late as can be, to get the result


class Terms(NamedTuple):
    """What the ranks must agree on, under the names that an error shows."""

    model_width: int
    top_k: int
    experts_per_rank: int
    dispatch_in_mxfp8: bool
    x_requires_grad: bool
    scores_require_grad: bool
    anything_requires_grad: bool


class Visitors(NamedTuple):
    tokens_VD: Tensor | TiedRows
    scores_VK: Tensor | None  # contiguous fp32
    ids_VK: Tensor | None  # counted from this rank's first expert; -1 for another rank's
    num_rows: int | None  # at least the slots that are not -1, if any may be


Columns = tuple[int, int]  # the first, and one past the last


class Piece(NamedTuple):
    """Some columns of the visitors' replies, as an exchange asks for them."""

    columns: Columns | None  # None for all
    dtype: torch.dtype = torch.bfloat16
    outbox_VN: Tensor | None = None  # where to make them, if it matters


Replies = Callable[[Piece], Tensor]  # computes one, [V, N]
Grads = Sequence[Tensor | None]  # of the tokens, and of their scores


class Exchange(Protocol):
    """The plan for one routing, which serves its forward and its backward pass."""

    @property
    def is_padded(self) -> bool:
        """Whether the visitors and their rows have room for any routing, and are mostly spare."""
        return False

    def dispatch(self, x_TD: Tensor, scores_TK: Tensor | None) -> InFlight[Visitors]:
        """`scores_TK` is contiguous fp32."""

    def dispatch_grad(self, grad_TD: Tensor) -> InFlight[Tensor | TiedRows]:
        """The output's gradient, to the same ranks in the same order."""

    def combine(self, replies: Replies, dtype: torch.dtype) -> InFlight[Tensor]:
        """The sum of each token's replies, [T, D]. It asks for all pieces before it returns."""

    def combine_grads(
        self, replies: Replies | None, grad_VK: Tensor | None, dtype: torch.dtype
    ) -> InFlight[Grads]:
        """`combine`, and each slot's gradient from the rank of its expert, [T, K]."""
