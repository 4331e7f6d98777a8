"""Spares the host a pass's Python: once its shapes have come often enough, it runs from a plan."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from threading import get_ident
from types import ModuleType, NoneType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import compat
from . import reference

F = TypeVar("F", bound=Callable[..., Any])

# Recording costs what about this many replays save, so sizes that come and go cannot thrash.
SIGHTINGS = 16
MOST_KEYS = 1024  # for each function
CONSTANTS = frozenset({NoneType, bool, int, float, str, torch.dtype, torch.device})
_pauses: list[None] = []  # not thread-local: autograd has threads of its own
_in_a_pass: set[int] = set()  # threads; the passes that it calls need not look for plans


class _Entry:
    sightings = 0
    plan: Callable[[list[Tensor], list[int]], Any] | None = None


@contextmanager
def paused() -> Iterator[None]:
    """For code that spies on a backend's functions, which a replay does not call."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def _describe(values: Iterable[Any], key: list[Any], tensors: list[Tensor]) -> bool:
    """Adds to `key` and `tensors`. False if a value is of a kind that no key can stand for."""
    for value in values:
        kind = type(value)
        if kind in CONSTANTS:
            key.append(value)
        elif kind is Tensor or kind is nn.Parameter:
            key += value.shape, value.stride(), value.dtype, value.get_device()
            tensors.append(value)
        elif kind is list or isinstance(value, tuple):
            key += kind, len(value)
            if not _describe(value, key, tensors):
                return False
        else:
            return False
    return True


def _aliasing(tensors: list[Tensor], addresses: list[int]) -> Iterator[tuple[int, int, int]]:
    """For each, the first on its storage, its distance from that, and the first that it is."""
    storages, ids = list(map(compat.storage_id, tensors)), list(map(id, tensors))
    for storage, address, own in zip(storages, addresses, ids, strict=True):
        first = storages.index(storage)
        yield first, address - addresses[first], ids.index(own)


def replayed(function: F) -> F:
    """For `function(run_on, *arguments)`, which is simply called unless `run_on` is a fast backend.

    Arguments are positional. They and the result are tensors and `CONSTANTS`, in any tuples, named
    tuples and lists. The function may depend on nothing else, and on no tensor's values. All that
    it may do is allocate, take views, launch kernels and run the ops of `recording.REPEATED`.
    Otherwise it gets no plan, and `recording`'s logger says why.
    """
    entry_of = lru_cache(MOST_KEYS)(lambda *key: _Entry())

    @wraps(function)
    def call(run_on: Any, *arguments: Any) -> Any:
        if type(run_on) is not ModuleType or run_on is reference or _pauses:
            return function(run_on, *arguments)
        if (thread := get_ident()) in _in_a_pass or (place := compat.plain_stream()) is None:
            return function(run_on, *arguments)
        key: list[Any] = [run_on, place, thread]  # a plan writes to its structs, so none is shared
        tensors: list[Tensor] = []
        if not _describe(arguments, key, tensors):
            return function(run_on, *arguments)
        addresses = list(map(Tensor.data_ptr, tensors))
        for address in addresses:
            if not address:  # it is empty, or autograd's zeros
                return function(run_on, *arguments)
            key.append(address % 16)
        if len(set(map(compat.storage_id, tensors))) < len(tensors):
            key += _aliasing(tensors, addresses)
        entry = entry_of(*key)
        if entry.plan is not None:
            return entry.plan(tensors, addresses)
        entry.sightings += 1
        _in_a_pass.add(thread)
        try:
            if entry.sightings != SIGHTINGS:
                return function(run_on, *arguments)
            from .recording import record  # only CUDA builds of torch can import it

            result, entry.plan = record(function, (run_on, *arguments), tensors, *place)
            return result
        finally:
            _in_a_pass.remove(thread)

    return call  # type: ignore[return-value]
