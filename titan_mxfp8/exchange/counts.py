"""What ranks tell each other before tokens travel: how many will come, and on what terms.

P ranks, C int32 columns.
"""

from functools import cached_property, lru_cache

import torch
import torch.distributed as dist

from .interface import Terms
from .wire import Load, Splits

Columns = list[list[int]]  # each has an entry for each rank
_TERMS = [*Terms._fields, "a Hopper backend, which MXFP8 dispatch needs on all ranks or on none,"]


def check_terms(columns: Columns) -> None:
    for name, by_rank in zip(_TERMS, columns, strict=True):
        if len(set(by_rank)) > 1:
            raise ValueError(
                f"expert-parallel ranks must agree on {name.replace('_', ' ')}, but by rank it is "
                f"{by_rank}"
            )


@lru_cache(maxsize=256)
def _blank(columns: int, terms: tuple[int, ...], P: int, device: torch.device) -> torch.Tensor:
    return torch.tensor([0] * (columns + 1) + [*terms], dtype=torch.int32, device=device).repeat(
        2, P, 1
    )


class Counts:
    """A row for each rank: `columns` zeros to count into, this rank's token count, and the terms.

    Send them at once, and read them as late as can be.
    """

    def __init__(
        self, columns: int, terms: tuple[int, ...], group: dist.ProcessGroup, ids_TK: torch.Tensor
    ) -> None:
        self.group, self._columns = group, columns
        self._both_2PC = _blank(columns, terms, group.size(), ids_TK.device).clone()
        self.ours_PC, self._theirs_PC = self._both_2PC.unbind()
        self.ours_PC.select(1, columns).fill_(ids_TK.shape[0])

    def send(self) -> None:
        dist.all_to_all_single(self._theirs_PC, self.ours_PC, group=self.group)
        self._on_host_2PC = self._both_2PC.to("cpu", non_blocking=True)
        is_cpu = self.ours_PC.is_cpu
        self._copied = None if is_cpu else torch.accelerator.current_stream().record_event()

    @cached_property
    def agreed(self) -> tuple[Columns, Columns]:
        """What this rank sent, and what it received."""
        if self._copied is not None:
            self._copied.synchronize()  # the layer's one host sync
        ours, theirs = self._on_host_2PC.mT.tolist()
        check_terms(theirs[-len(_TERMS) :])
        return ours, theirs

    def load(self, column: int = 0) -> Load:
        """From the two columns that a backend's `destinations` counted into."""
        ours, theirs = self.agreed
        splits = Splits(theirs[column], ours[column], self.group)
        return Load(splits, sum(theirs[column + 1]), max(theirs[self._columns]))
