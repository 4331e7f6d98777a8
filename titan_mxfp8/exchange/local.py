"""The exchange of a rank that holds every expert: nothing travels."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import TiedRows
from .interface import Grads, InFlight, Visitors


class Local(NamedTuple):
    ids_TK: Tensor | None  # None for a dense FFN
    is_padded: bool = False

    def dispatch(self, x_TD: Tensor, scores_TK: Tensor | None) -> InFlight[Visitors]:
        return lambda: Visitors(x_TD, scores_TK, self.ids_TK, None)

    def dispatch_grad(self, grad_TD: Tensor) -> InFlight[Tensor | TiedRows]:
        return lambda: grad_TD

    def reply_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def outbox(self) -> None:
        return None

    def combine(self, out_VD: Tensor, dtype: torch.dtype) -> InFlight[Tensor]:
        return lambda: out_VD

    def combine_grads(
        self, grad_VD: Tensor | None, grad_VK: Tensor | None, dtype: torch.dtype
    ) -> InFlight[Grads]:
        return lambda: (grad_VD, grad_VK)
