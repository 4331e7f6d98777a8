"""Memory that every rank of a node can read, and the order in which they may.

A window has one outbox for each kind of transfer. A transfer is always the same: each rank writes
its own outbox, all meet at a barrier, and each reads the others' on a stream of its own. A rank
reaches a barrier only after its earlier reads. So an outbox may be written again once any later
barrier has passed, which is nearly always that of another outbox's transfer.

A CUDA graph cannot know what ran before it, so it starts with a barrier. Nor does the host see a
replay, so from a window's first capture on, each eager transfer does too. The ranks' barriers pair
up only if they all capture, replay and run eagerly at the same points.
"""

import socket
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import compat
from ..backends import backend_name
from ..errors import UsageError
from ..formats import Outboxes
from .nodes import gathered, spans_nodes
from .streams import urgent_stream

T = TypeVar("T")
ALIGNMENT = 512
_in_graphs: set["Window"] = set()  # a graph holds their addresses, and does not say when it dies


class NoPeerMemory(UsageError):
    """Every rank of the group raises it, with the same `reason`."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f'mxfp8.exchange is "peer_memory", but {reason}. Use "auto" or "all_to_all".'
        )
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.reason,)  # or a copy would wrap the message again


def first_reason(reason: str | None, group: dist.ProcessGroup | None) -> str | None:
    """Among the ranks of the group, or with None of the whole job. A collective."""
    return next(filter(None, gathered(reason, group)), None)


def refuse_together(reason: str | None, group: dist.ProcessGroup) -> None:
    """One rank's reason stops all of them, so that none waits for it."""
    if first := first_reason(reason, group):
        raise NoPeerMemory(first)


def _together(attempt: Callable[[], T], what: str, group: dist.ProcessGroup) -> T:
    reason = None
    try:
        result = attempt()
    except RuntimeError as error:
        reason = f"rank {dist.get_rank()} could not {what} ({str(error).splitlines()[0]})"
    refuse_together(reason, group)
    return result


class Traffic(NamedTuple):
    """Of a transfer: a row of so many bytes for each slot of `rank_TK` that is not -1."""

    rank_TK: Tensor
    row_bytes: int


class Window:
    """Making one is a collective."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, sizes: Sequence[int]):
        self.sizes, self.rank = sizes, group.rank()
        starts = [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]
        buffers = self._map(group, device, starts[-1])
        parts = [[buffer[start:end] for buffer in buffers] for start, end in pairwise(starts)]
        self.outboxes = [
            Outboxes(each, torch.tensor(self._table(each), device=device)) for each in parts
        ]
        self._stream = urgent_stream(device) if device.type == "cuda" else None
        self._last: int | None = None  # the outbox that peers may still be reading
        self._graph: int | None = None  # the latest capture, outside which `_last` says nothing

    # What a stand-in replaces

    @staticmethod
    def check(group: dist.ProcessGroup, device: torch.device, backend: str) -> None:
        """Raises `NoPeerMemory` where a window cannot work. A collective."""
        refuse_together(unfit(group, device, backend), group)
        from ..backends.cuda_peers import has_atomics  # only CUDA builds of torch can import it

        names, indices = zip(*gathered((socket.gethostname(), device.index), group), strict=True)
        if len(set(names)) > 1:
            raise NoPeerMemory("the expert-parallel group spans machines")
        others = set(indices) - {device.index}
        linked = all(i < torch.cuda.device_count() and has_atomics(device.index, i) for i in others)
        refuse_together(None if linked else "the GPUs are not linked by NVLink", group)

    def _map(self, group: dist.ProcessGroup, device: torch.device, size: int) -> list[Tensor]:
        """Each rank's bytes."""
        own = _together(lambda: compat.symmetric_bytes(size, device), "allocate it", group)
        self._handle = _together(lambda: compat.rendezvous(own, group), "map it", group)
        self._own, self._timeout = own, compat.timeout_of(group, device)
        return [self._handle.get_buffer(rank, [size], torch.uint8) for rank in range(group.size())]

    def _seats(self, ranks: int) -> Sequence[int]:
        return [self.rank] * ranks

    def _barrier(self) -> None:
        """If a rank has died, the others' GPUs stop with an error after the group's timeout."""
        self._handle.barrier(0, int(self._timeout().total_seconds() * 1000))

    def _read(self, read: Callable[[], None], traffic: Traffic) -> None:
        read()

    # A transfer

    def _table(self, each: list[Tensor]) -> list[tuple[int, int]]:
        return list(zip([x.data_ptr() for x in each], self._seats(len(each)), strict=True))

    def _capture(self) -> int | None:
        if self._stream is None or not torch.cuda.is_current_stream_capturing():
            return None
        from ..backends.driver import capture_id  # only CUDA builds of torch can import it

        return capture_id()

    def _meet(self, then: Callable[[], None]) -> Any:
        """The caller's stream waits for the barrier, and not for `then`, whose event it gets."""
        if (side := self._stream) is None:
            self._barrier()
            then()
            return None
        current = torch.cuda.current_stream(side.device)
        side.wait_stream(current)
        torch.cuda.set_stream(side)
        try:
            self._barrier()
            current.wait_stream(side)  # which also lets the read start before the next GEMM
            then()
            return side.record_event()
        finally:
            torch.cuda.set_stream(current)

    def claim(self, outbox: int) -> None:
        """Comes before each write to this rank's outbox."""
        graph = self._capture()
        if self._last == outbox or self._graph != graph:
            self._meet(lambda: None)
            self._last = None
        if graph is not None:
            self._graph = graph
            _in_graphs.add(self)

    def share(self, outbox: int, read: Callable[[], None], traffic: Traffic) -> Callable[[], None]:
        """Comes after the write. Returns the wait for `read`, whose tensors must outlive it."""
        done = self._meet(lambda: self._read(read, traffic))
        self._last = outbox
        return (lambda: None) if done is None else done.wait


def unfit(group: dist.ProcessGroup, device: torch.device, backend: str) -> str | None:
    """Why this rank cannot use peer memory, as far as it can tell."""
    if spans_nodes(group, device):
        return "the expert-parallel group spans nodes"
    if device.type != "cuda":
        return "peer memory needs GPUs"
    if backend_name(device, backend) != "hopper":  # the others would work through every spare row
        return "peer memory needs the Hopper backend"
    return None
