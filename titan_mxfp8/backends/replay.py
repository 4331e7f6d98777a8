"""Spares the host a pass's Python: once its shapes have come often enough, it runs from a plan."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from threading import get_ident
from types import ModuleType, NoneType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from .. import compat
from . import reference

F = TypeVar("F", bound=Callable[..., Any])

# Recording costs what about this many replays save, so sizes that come and go cannot thrash.
SIGHTINGS = 16
MOST_KEYS = 1024  # for each function
CONSTANTS = frozenset({NoneType, bool, int, float, str, torch.dtype, torch.device})
_pauses: list[None] = []  # not thread-local: autograd has threads of its own
_in_a_pass: set[int] = set()  # threads; the passes that it calls need not look for plans
_listeners: dict[int, Callable[..., None]] = {}  # by thread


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


@contextmanager
def heard_by(hear: Callable[..., None]) -> Iterator[None]:
    """Makes `hear` the `listener` to this thread's launches and TMA maps: see recording.py."""
    _listeners[get_ident()] = hear
    try:
        yield
    finally:
        del _listeners[get_ident()]


def listener() -> Callable[..., None] | None:
    return _listeners.get(get_ident())


def _describe(values: list[Any], key: list[Any]) -> tuple[list[Tensor], list[int]] | None:
    """Adds to `key`, and gives the tensors and their addresses. None if no key would do."""
    tensors, addresses = [], []
    for value in values:
        if (kind := type(value)) in CONSTANTS:
            key.append(value)
        elif kind is Tensor or kind is Parameter:
            if not (address := value.data_ptr()):  # it is empty, or autograd's zeros
                return None
            key += value.shape, value.stride(), value.dtype, value.get_device(), address % 16
            tensors.append(value)
            addresses.append(address)
        elif isinstance(value, (tuple, list)):
            key += kind, len(value)
            values += value
        else:
            return None
    if len(set(map(compat.storage_id, tensors))) < len(tensors):
        key += _aliasing(tensors, addresses)
    return tensors, addresses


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
    it may do is allocate, take views, run the ops of `recording.REPEATED`, and `launch` with
    driver.py or triton_launch.py. Otherwise it gets no plan, and `recording`'s logger says why. But
    a kernel that is launched in another way is noticed only if it alone takes a new tensor.
    """
    entry_of = lru_cache(MOST_KEYS)(lambda *key: _Entry())

    @wraps(function)
    def call(run_on: Any, *arguments: Any) -> Any:
        if type(run_on) is not ModuleType or run_on is reference or _pauses:
            return function(run_on, *arguments)
        if (thread := get_ident()) in _in_a_pass or (place := compat.plain_stream()) is None:
            return function(run_on, *arguments)
        key: list[Any] = [run_on, place, thread]  # a plan writes to its structs, so none is shared
        if (inputs := _describe([*arguments], key)) is None:
            return function(run_on, *arguments)
        if (entry := entry_of(*key)).plan is not None:
            return entry.plan(*inputs)
        entry.sightings += 1
        _in_a_pass.add(thread)
        try:
            if entry.sightings != SIGHTINGS:
                return function(run_on, *arguments)
            from .recording import record  # only CUDA builds of torch can import it

            result, entry.plan = record(function, (run_on, *arguments), inputs[0], *place)
            return result
        finally:
            _in_a_pass.remove(thread)

    return call  # type: ignore[return-value]
