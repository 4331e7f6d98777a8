"""Rows on the wire: their bytes, and their way between ranks.

S rows on the wire, D model width, W bytes per row.
"""

from __future__ import annotations  # or each call would evaluate those of its inner functions

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..formats import BLOCK, E4M3, TiedRows
from .interface import InFlight

VECTOR = 16  # the kernels read rows of values in vectors of this many bytes
# The GEMM gathers rows straight from what arrives, and is a fifth slower if they straddle sectors.
SECTORS = 64


class Wire(NamedTuple):
    """One row's bytes: values, scales, padding, then `extras` int32 that belong to the token."""

    width: int
    mxfp8: bool = True
    extras: int = 0
    alignment: int = SECTORS

    @property
    def row_bytes(self) -> int:
        size = self.width + self.width // BLOCK if self.mxfp8 else 2 * self.width
        return -(-(size + 4 * self.extras) // self.alignment) * self.alignment

    def empty(self, rows: int, device: torch.device) -> Tensor:
        return torch.empty(rows, self.row_bytes, dtype=torch.uint8, device=device)

    def mxfp8_of(self, bytes_SW: Tensor) -> tuple[Tensor, Tensor]:
        D = self.width
        return bytes_SW.narrow(1, 0, D).view(E4M3), bytes_SW.narrow(1, D, D // BLOCK)

    def bf16_of(self, bytes_SW: Tensor) -> Tensor:
        return bytes_SW.narrow(1, 0, 2 * self.width).view(torch.bfloat16)

    def tokens_of(self, bytes_SW: Tensor) -> Tensor | TiedRows:
        return TiedRows(*self.mxfp8_of(bytes_SW)) if self.mxfp8 else self.bf16_of(bytes_SW)

    def extras_of(self, bytes_SW: Tensor) -> Tensor:
        return bytes_SW.view(torch.int32).narrow(1, -self.extras, self.extras)

    def choices_of(self, bytes_SW: Tensor) -> tuple[Tensor, Tensor]:
        """Contiguous copies of the scores and the ids that `write_choices` left in the extras."""
        choices_2SK = self.extras_of(bytes_SW).view(-1, 2, self.extras // 2).transpose(0, 1)
        scores_SK, ids_SK = choices_2SK.contiguous().unbind()
        return scores_SK.view(torch.float32), ids_SK


class Splits(NamedTuple):
    """How many rows this rank receives from each rank of `group`, and sends to each."""

    receives: list[int]
    sends: list[int]
    group: dist.ProcessGroup

    def reverse(self) -> Splits:
        return Splits(self.sends, self.receives, self.group)

    def start(self, rows: Tensor) -> InFlight[Tensor]:
        rows, received = rows.contiguous(), rows.new_empty(sum(self.receives), rows.shape[1])
        work = dist.all_to_all_single(received, rows, *self, async_op=True)

        def wait(_alive: Tensor = rows) -> Tensor:  # it may be another stream that waits
            work.wait()
            return received

        return wait


class Load(NamedTuple):
    """What one hop carries."""

    splits: Splits
    slots: int  # of the rows that this rank receives, those that are not -1
    most_tokens: int  # of any rank of the group
