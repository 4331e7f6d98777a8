"""Peer memory whose other ranks all do as this one does, over a modelled wire."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from titan_mxfp8.exchange.window import Traffic, Window, refuse_together, unfit

from .wire import Clock


class MirroredWindow(Window):
    """Every outbox is this rank's own. From each peer it fetches what that peer would from it."""

    @staticmethod
    def check(group: Any, device: torch.device, backend: str) -> None:
        refuse_together(unfit(group, device, backend), group)

    def _map(self, group: Any, device: torch.device, size: int) -> list[Tensor]:
        self.wire, self.sent, self.transfers = group.wire, group.sent, 0
        self.device = device
        return [torch.empty(size, dtype=torch.uint8, device=device)] * group.size()

    def _seats(self, ranks: int) -> Sequence[int]:
        return range(ranks)

    def _barrier(self) -> None:
        self.clock = Clock(self.device, tokens=True)

    def _read(self, read: Callable[[], None], traffic: Traffic) -> None:
        from titan_mxfp8.backends.cuda_peers import SMS  # only CUDA builds of torch can import it

        read()
        # Counting the rows is a host sync, which the real exchange lacks. Routing is even, so the
        # count of the first, second, fourth... transfer stands for those in between.
        self.transfers += 1
        if self.transfers.bit_count() == 1 and not torch.cuda.is_current_stream_capturing():
            self.rows_per_token = (traffic.rank_TK > 0).sum().item() / len(traffic.rank_TK)
        size = self.rows_per_token * len(traffic.rank_TK) * traffic.row_bytes
        self.sent["all_to_all"]["nvlink"] += size
        if seconds := self.wire.seconds({"nvlink": size}):
            self.clock.hold_sms(seconds, SMS)
