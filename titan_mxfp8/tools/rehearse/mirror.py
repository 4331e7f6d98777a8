"""A process group whose other ranks all do as this one does, over a modelled wire.

An all-to-all returns what it was given, an all-gather repeats the shard, and a reduction keeps this
rank's own values. So each kernel gets data of the right size and kind, but the loss means nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .window import MirroredWindow
from .wire import KINDS, LINKS, Load, Wire, holding_sms

Bytes = dict[str, dict[str, float]]  # by kind of collective, then by link
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def no_bytes() -> Bytes:
    return {kind: dict.fromkeys(LINKS, 0.0) for kind in KINDS}


def join(ranks: int, wire: Wire) -> Bytes:
    """Become rank 0 of a mirrored job. Returns the running count of what this rank sends."""
    sent = no_bytes()

    def create(options: Any, _: Any) -> Mirror:
        return Mirror(options.global_ranks_in_group or range(ranks), wire, sent)

    dist.Backend.register_backend("mirror", create, extended_api=True, devices=["cpu", "cuda"])
    dist.init_process_group("mirror", store=dist.HashStore(), rank=0, world_size=ranks)
    return sent


def _fill(out: Tensor, source: Tensor) -> None:
    """Repeats `source` all over `out`, in whole words. A profile knows it by its exclusive or."""
    if not (size := source.nbytes):
        return
    starts = source.data_ptr(), out.data_ptr()
    word = _WORDS[math.gcd(8, size, *starts)]
    source, copies = source.reshape(-1).view(word), out.view(-1).view(word)
    if out.nbytes > size:
        in_place = int(starts[0] == starts[1])
        copies = copies.view(-1, source.shape[0])[in_place:]
        source = source.expand_as(copies)
    torch.bitwise_xor(source, 0, out=copies)


class _Work(dist.Work):
    """Like NCCL's, it holds the tensors until the current stream has been told to wait."""

    def __init__(self, tensors: Sequence[Tensor], done: torch.cuda.Event | None) -> None:
        super().__init__()
        self.tensors, self.done = tensors, done

    def wait(self, timeout: Any = None) -> bool:
        if self.done is not None:
            self.done.wait()
        self.tensors = ()
        return True

    def get_future(self) -> torch.futures.Future:
        """For DDP, whose all-reduce is thereby never hidden."""
        future: torch.futures.Future = torch.futures.Future()
        future.set_result(list(self.tensors))
        self.wait()
        return future


class Mirror(dist.ProcessGroup):
    window = MirroredWindow

    def __init__(self, ranks: Sequence[int], wire: Wire, sent: Bytes) -> None:
        super().__init__(0, len(ranks))  # type: ignore[call-arg, arg-type]
        self.ranks, self.wire, self.sent = ranks, wire, sent
        self.ring = wire.ring(ranks[0], ranks, 1)  # for each byte of a shard
        self.stream = torch.cuda.Stream() if torch.cuda.is_available() else None
        self.last: torch.cuda.Event | None = None
        self.capture: int | None = None  # the graph in which `last` was recorded

    def _run(
        self, loads: dict[str, Load], tensors: Sequence[Tensor], move: Callable[[], Any], opts: Any
    ) -> _Work:
        for kind, load in loads.items():
            for link, size in load.items():
                self.sent[kind][link] += size
        seconds = sum(map(self.wire.seconds, loads.values()))
        if not seconds or self.stream is None or not tensors[0].is_cuda:
            move()
            return _Work(tensors, None)
        from titan_mxfp8.backends.driver import capture_id  # only CUDA builds of torch have it

        # As with NCCL, a blocking call takes the caller's stream, and a group does one at a time.
        stream = current = torch.cuda.current_stream()
        if getattr(opts, "asyncOp", True):
            (stream := self.stream).wait_stream(current)
        if self.last is not None and self.capture == capture_id():
            stream.wait_event(self.last)
        holding = holding_sms(tensors[0].device, seconds, tokens="all_to_all" in loads)
        with torch.cuda.stream(stream), holding:
            move()
        self.last, self.capture = stream.record_event(), capture_id()
        return _Work(tensors, self.last)

    def _around(self, shard_bytes: float) -> Load:
        return {link: share * shard_bytes for link, share in self.ring.items()}

    def alltoall_base(  # type: ignore[override]
        self, out: Tensor, rows: Tensor, receives: list[int], sends: list[int], opts: Any = None
    ) -> _Work:
        row_bytes = rows.itemsize * rows.shape[1:].numel()
        sizes = [row_bytes * n for n in sends or [len(rows) // self.size()] * self.size()]
        load = self.wire.direct(self.ranks[0], self.ranks, sizes)
        return self._run({"all_to_all": load}, [out, rows], lambda: _fill(out, rows), opts)

    def allgather_into_tensor_coalesced(  # type: ignore[override]
        self, outs: list[Tensor], shards: list[Tensor], opts: Any = None
    ) -> _Work:
        loads = {"all_gather": self._around(sum(shard.nbytes for shard in shards))}
        return self._run(loads, outs + shards, lambda: list(map(_fill, outs, shards)), opts)

    def reduce_scatter_tensor_coalesced(  # type: ignore[override]
        self, outs: list[Tensor], wholes: list[Tensor], opts: Any = None
    ) -> _Work:
        loads = {"reduce_scatter": self._around(sum(out.nbytes for out in outs))}
        own = [x.reshape(-1)[: out.numel()] for out, x in zip(outs, wholes, strict=True)]
        return self._run(loads, outs + wholes, lambda: list(map(_fill, outs, own)), opts)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> _Work:  # type: ignore[override]
        half = self._around(sum(tensor.nbytes for tensor in tensors) / self.size())
        return self._run({"reduce_scatter": half, "all_gather": half}, tensors, lambda: None, opts)

    allreduce_coalesced = allreduce  # type: ignore[assignment]

    def _allgather_base(self, out: Tensor, shard: Tensor, opts: Any = None) -> _Work:  # type: ignore[override]
        return self.allgather_into_tensor_coalesced([out], [shard], opts)

    def _reduce_scatter_base(self, out: Tensor, whole: Tensor, opts: Any = None) -> _Work:  # type: ignore[override]
        return self.reduce_scatter_tensor_coalesced([out], [whole], opts)

    # Their names in newer releases of torch.
    all_to_all_single = alltoall_base  # type: ignore[assignment]
    all_gather_single, reduce_scatter_single = _allgather_base, _reduce_scatter_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced

    # These only set a job up, and take no time.

    def allgather(self, outs: list[list[Tensor]], own: list[Tensor], opts: Any = None) -> _Work:  # type: ignore[override]
        for out in outs[0]:
            out.copy_(own[0])
        return _Work(outs[0], None)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> _Work:  # type: ignore[override]
        return _Work(tensors, None)

    def barrier(self, opts: Any = None) -> _Work:  # type: ignore[override]
        return _Work((), None)

    # torch asks a Python group for its name.

    def getBackendName(self) -> str:
        return "mirror"

    def setGroupName(self, name: str) -> None:
        self.given_name = name

    def getGroupName(self) -> str:
        return self.given_name

    def setGroupDesc(self, description: str) -> None:
        self.description = description

    def getGroupDesc(self) -> str:
        return self.description
