"""FSDP's reduce-scatter with no copy: the GEMM writes a gradient to the collective's input.

FSDP would take a bf16 gradient from autograd and copy it to fp32. It would also make the next group
wait for the collective, since it keeps one input for a whole model. Only plain cases come here. The
choice reads nothing that differs between ranks, and all other cases are left to FSDP.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import compat
from ..compat import fsdp
from ..compat.fsdp import ShardedParameter


def reduce_directly(module: nn.Module) -> None:
    """If `module` gets an FSDP group of its own later, its weights' gradients skip autograd."""
    module.mxfp8_reduction = None  # type: ignore[assignment]
    fsdp.on_groups(_attach)


def reduction_of(module: nn.Module) -> "Reduction | None":
    return None if torch.compiler.is_compiling() else vars(module).get("mxfp8_reduction")


def _attach(group: fsdp.Group) -> None:
    module, *others = group.modules
    if not others and hasattr(module, "mxfp8_reduction"):
        module.mxfp8_reduction = Reduction(group)
    group.before_reduction(_in_flight.let_one_group_pass)
    group.on_finish(_in_flight.join)


class _InFlight:
    """The inputs of the last collective, which are kept until the computing stream waits for it."""

    def __init__(self) -> None:
        self.held: tuple[Any, torch.Event, list[Tensor]] | None = None
        self.was_passed = False

    def hold(self, streams: Any, done: torch.Event, inputs: list[Tensor]) -> None:
        self.join()
        self.held, self.was_passed = (streams, done, inputs), False

    def let_one_group_pass(self) -> None:
        """That is the experts' own block. The next may be an embedding, which needs the room."""
        if self.was_passed:
            self.join()
        self.was_passed = True

    def join(self) -> None:
        if self.held is not None:
            streams, done, _ = self.held
            streams.current_stream().wait_event(done)
            self.held = None


_in_flight = _InFlight()


class Reduction:
    """Reduces what GEMMs wrote for one FSDP group, when FSDP reduces its other gradients."""

    def __init__(self, group: fsdp.Group) -> None:
        self.group = group
        self.written: dict[ShardedParameter, Tensor] = {}
        # Ours goes last, or the next group would wait for it while it waits for the biases'.
        group.after_reduction(self._reduce)
        group.on_reset(self._abandon)

    @property
    def is_local(self) -> bool:
        return self.group.reducing_ranks.size() == 1

    def take(self, weights: Sequence[Tensor]) -> list[ShardedParameter] | None:
        """The parameters of these unsharded weights, or None to leave their gradients to FSDP."""
        found = [p for weight in weights if (p := self.group.find(weight)) is not None]
        if len(found) < len(weights) or not self.group.reduces_plainly():
            return None
        if not all(map(self._serves, found)):
            return None
        _in_flight.join()
        self.group.free_last_input()
        self.group.wait_for_own_reduction()
        return found

    def inputs(self, parameters: list[ShardedParameter]) -> tuple[list[Tensor], bool]:
        """Where a GEMM puts their gradients, and whether it must add to what is there."""
        adds = any(p in self.written for p in parameters)
        for p in parameters:
            if p not in self.written:
                new = torch.zeros if adds else torch.empty
                self.written[p] = new(p.shape, dtype=self._dtype(p), device=p.device)
        return [self.written[p] for p in parameters], adds

    def _serves(self, p: ShardedParameter) -> bool:
        is_cut_evenly_by_rows = p.dim < 2 and p.shape[p.dim] % p.group.size() == 0
        can_write = p not in self.written or self._dtype(p) == torch.float32  # no GEMM adds to bf16
        return is_cut_evenly_by_rows and can_write and p.has_plain_gradient()

    def _dtype(self, p: ShardedParameter) -> torch.dtype:
        """One rank sums nothing: what the GEMM writes is the sharded gradient."""
        return p.sharded.dtype if self.is_local else torch.float32

    def _reduce(self) -> None:
        if not self.written:
            return
        written, self.written = self.written, {}
        streams, stream = self.group.streams, self.group.reducing_stream
        stream.wait_stream(streams.current_stream())
        with streams.stream(stream):
            shards = written if self.is_local else self._scatter(written)
            for parameter, shard in shards.items():
                parameter.accumulate(shard)
        _in_flight.hold(streams, stream.record_event(), list(written.values()))

    def _scatter(self, wholes: dict[ShardedParameter, Tensor]) -> dict[ShardedParameter, Tensor]:
        ranks = self.group.reducing_ranks
        shards = {p: whole.new_empty(p.local().shape) for p, whole in wholes.items()}
        compat.reduce_scatter_together(_by_rows(shards), _by_rows(wholes), ranks)
        if self.group.averages:
            for shard in shards.values():
                shard.div_(ranks.size())
        return shards

    def _abandon(self) -> None:
        _in_flight.join()
        self.written.clear()


def _by_rows(grads: dict[ShardedParameter, Tensor]) -> list[Tensor]:
    """Contiguous pieces that FSDP cuts along their first axis: whole stacks, or single matrices."""
    return [piece for p, grad in grads.items() for piece in (grad.unbind() if p.dim else [grad])]
