"""The exchange of a rank that holds every expert: nothing travels."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import TiedRows
from .interface import Grads, InFlight, Piece, Replies, Visitors


class Local(NamedTuple):
    ids_TK: Tensor | None  # None for a dense FFN
    is_padded: bool = False

    def dispatch(self, x_TD: Tensor, scores_TK: Tensor | None) -> InFlight[Visitors]:
        return lambda: Visitors(x_TD, scores_TK, self.ids_TK, None)

    def dispatch_grad(self, grad_TD: Tensor) -> InFlight[Tensor | TiedRows]:
        return lambda: grad_TD

    def combine(self, replies: Replies, dtype: torch.dtype) -> InFlight[Tensor]:
        out_TD = replies(Piece(None, dtype))
        return lambda: out_TD

    def combine_grads(
        self, replies: Replies | None, grad_VK: Tensor | None, dtype: torch.dtype
    ) -> InFlight[Grads]:
        grad_TD = None if replies is None else replies(Piece(None, dtype))
        return lambda: (grad_TD, grad_VK)
