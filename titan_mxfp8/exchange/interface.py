"""How tokens reach their experts, and how the results come back.

T tokens of this rank, V visitors (the tokens that its experts serve), K experts per token,
D model width.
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

    def reply_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What `combine` takes to give `dtype`."""
        return torch.bfloat16

    def outbox(self) -> Tensor | None:
        """The [V, D] in which the next replies must be made, if it matters."""
        return None

    def combine(self, out_VD: Tensor, dtype: torch.dtype) -> InFlight[Tensor]:
        """The sum of each token's replies, [T, D]."""

    def combine_grads(
        self, grad_VD: Tensor | None, grad_VK: Tensor | None, dtype: torch.dtype
    ) -> InFlight[Grads]:
        """`combine`, and each slot's gradient from the rank of its expert, [T, K]."""
