"""Peer memory for CPU ranks: files that they all map."""

from itertools import count

import torch
import torch.distributed as dist

from titan_mxfp8.exchange import peers
from titan_mxfp8.exchange.window import Window

_numbers = count()


class SharedWindow(Window):
    @staticmethod
    def check(group, device, backend):
        pass

    def _map(self, group, device, size):
        self.group, number = group, [next(_numbers)]
        ranks = dist.get_process_group_ranks(group)
        dist.broadcast_object_list(number, ranks[0], group)
        names = [f"window-{ranks[0]}-{number[0]}-{rank}" for rank in ranks]
        options = {"shared": True, "size": size, "dtype": torch.uint8}
        torch.from_file(names[group.rank()], **options).fill_(0xFF)  # NaN, and no valid id
        self._barrier()
        return [torch.from_file(name, **options) for name in names]

    def _barrier(self):
        dist.barrier(self.group)


def share_memory(device="cpu"):
    """From now on, in this process."""
    if device == "cpu":
        peers.Window = SharedWindow
