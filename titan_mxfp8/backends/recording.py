"""Watches one run of a pass, and makes the plan that repeats it on other tensors.

A plan's steps share a list of tensors and one of their addresses: first the inputs, then each
tensor that a step makes. A root is a place in those lists.
"""

import ctypes
import logging
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .. import compat
from . import driver
from .replay import CONSTANTS
from .structs import TensorMap

logger = logging.getLogger(__name__)
Step = Callable[[list[Any], list[int]], Any]
Getter = Callable[[list[Any]], Any]

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# A plan calls these again. No value and no autocast changes the layout of their results.
REPEATED = {"clone", "contiguous", "reshape", "to", "_to_copy", "zeros", "new_zeros", "cumsum"}
REPEATED |= {"zero_", "fill_", "copy_", "add_"}
_MAP_FIELD: Any = TensorMap * 1  # type: ignore[operator]


class _NoPlan(Exception):
    pass


def _address_fields(kind: Any, start: int = 0) -> list[tuple[int, Any]]:
    """The offset and type of each pointer and TMA map in a struct."""
    if kind in (ctypes.c_void_p, TensorMap):
        return [(start, kind)]
    if issubclass(kind, ctypes.Array):
        parts = [(kind._type_, i * ctypes.sizeof(kind._type_)) for i in range(kind._length_)]
    else:
        parts = [(own, getattr(kind, name).offset) for name, own in getattr(kind, "_fields_", ())]
    return [field for own, offset in parts for field in _address_fields(own, start + offset)]


def _start(x: Tensor) -> int:
    """In bytes, within its storage."""
    return int(x.storage_offset()) * x.itemsize


def _layout(x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return tuple(x.shape), x.stride(), x.dtype


def _view(root: Tensor, distance: int, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    offset = (_start(root) + distance) // dtype.itemsize
    if dtype == root.dtype:
        return root.detach().as_strided(shape, strides, offset)
    return root.new_empty(0, dtype=dtype).set_(root.untyped_storage(), offset, shape, strides)


def _allocation(shape: Any, strides: Any, dtype: torch.dtype) -> Step:
    empty = compat.empty_on_current_gpu

    def step(tensors: list[Any], addresses: list[int]) -> None:
        tensors.append(new := empty(shape, strides, dtype))
        addresses.append(new.data_ptr())

    return step


def _repetition(op: Any, names: list[str], get: Getter, is_new: bool) -> Step:
    def step(tensors: list[Any], addresses: list[int]) -> None:
        args, values = get(tensors)
        result = op(*args, **dict(zip(names, values, strict=True)))
        if is_new:
            tensors.append(result)
            addresses.append(result.data_ptr())

    return step


class _Recording:
    """Hears each op and launch. It holds no tensor, so the run frees them as it always does."""

    def __init__(self, inputs: Sequence[Tensor], index: int, stream: int) -> None:
        self.index, self.stream = index, stream
        self.steps: list[Step] = []
        self.inputs = {id(x): root for root, x in enumerate(inputs)}
        self.roots: list[tuple[int, int, Any]] = []  # the address, the start and the layout
        self.storages: dict[int, tuple[int, range]] = {}  # its root, and its addresses
        self.last_uses: dict[int, int] = {}  # the step, for each root
        self.maps: dict[bytes, tuple[Any, ...]] = {}
        self.first_new = len(inputs)
        for x in inputs:
            self._add(x)

    def _add(self, x: Tensor) -> None:
        root, first = len(self.roots), x.data_ptr() - _start(x)
        span = range(first, first + x.untyped_storage().nbytes())
        self.roots.append((x.data_ptr(), _start(x), _layout(x)))
        if root >= self.first_new:  # those that it overlaps have been freed
            for storage, (_, old) in list(self.storages.items()):
                if max(old.start, span.start) < min(old.stop, span.stop):
                    del self.storages[storage]
        self.storages[compat.storage_id(x)], self.last_uses[root] = (root, span), len(self.steps)

    def _locate(self, address: int) -> tuple[int, int]:
        """Its root, and its distance from that."""
        roots = [root for root, span in self.storages.values() if address in span]
        if len(roots) != 1:
            raise _NoPlan(f"a kernel takes an address that lies in {len(roots)} of its tensors")
        self.last_uses[roots[0]] = len(self.steps)
        return roots[0], address - self.roots[roots[0]][0]

    def _getter(self, value: Any) -> Getter:
        """What finds the counterpart of `value` in a replay."""
        kind = type(value)
        if kind in CONSTANTS or kind in (torch.memory_format, torch.layout):
            return lambda tensors: value
        if isinstance(value, tuple | list):
            getters = [self._getter(item) for item in value]
            make = partial(tuple.__new__, kind) if hasattr(kind, "_fields") else kind
            return lambda tensors: make([get(tensors) for get in getters])
        if id(value) in self.inputs:
            return itemgetter(self.inputs[id(value)])
        if kind is not Tensor or compat.storage_id(value) not in self.storages:
            raise _NoPlan(f"it uses a {kind.__name__} that it was not given")
        root, _ = self.storages[compat.storage_id(value)]
        self.last_uses[root] = len(self.steps)
        _, start, layout = self.roots[root]
        distance, own = _start(value) - start, _layout(value)
        if (distance, own) == (0, layout) and root >= self.first_new:
            return itemgetter(root)
        return lambda tensors: _view(tensors[root], distance, *own)

    def _check_place(self, device: torch.device) -> None:
        if device.index != self.index or compat.current_stream(self.index) != self.stream:
            raise _NoPlan("it leaves the current device or stream")

    def op(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name, given = op.overloadpacket.__name__, [x for x in args if isinstance(x, Tensor)]
        storages = map(compat.storage_id, given)
        is_new = isinstance(result, Tensor) and compat.storage_id(result) not in storages
        if (op.is_view or name == "_unsafe_view") and not is_new:
            return
        if name in _ALLOCATIONS:
            step = _allocation(*_layout(result))
        elif name in REPEATED:
            step = _repetition(op, [*kwargs], self._getter([args, [*kwargs.values()]]), is_new)
        else:
            raise _NoPlan(f"it calls {op}")
        self._check_place(result.device)
        if is_new:
            self._add(result)
        self.steps.append(step)

    def tensor_map(self, encoded: TensorMap, address: int, *rest: Any) -> None:
        self.maps[bytes(encoded)] = address, rest  # type: ignore[call-overload]

    def launch(self, arguments: Any, device: torch.device, prepare: Callable[..., Any]) -> None:
        self._check_place(device)
        own = type(arguments).from_buffer_copy(arguments)
        words, start = memoryview(own).cast("B").cast("Q"), prepare(own)
        index, encode, pointers, maps = self.index, driver.encoded_map, [], []
        for offset, kind in _address_fields(type(own)):
            if kind is not TensorMap:
                if words[offset // 8] not in (0, driver.stream_counters(index, self.stream)):
                    pointers.append((offset // 8, *self._locate(words[offset // 8])))
            elif any(encoded := bytes(field := _MAP_FIELD.from_buffer(own, offset))):
                address, rest = self.maps.get(encoded, (0, ()))
                maps.append((field, *self._locate(address), rest))

        def step(tensors: list[Any], addresses: list[int]) -> None:
            for word, root, distance in pointers:
                words[word] = addresses[root] + distance
            for field, root, distance, rest in maps:
                field[0] = encode(index, addresses[root] + distance, *rest)
            start()

        self.steps.append(step)

    def plan(self, result: Any) -> Step:
        """It frees each tensor after its last use, which is no later than the run did."""
        get, made = self._getter(result), range(self.first_new, len(self.roots))
        steps = [
            (step, [root for root in made if self.last_uses[root] == number])
            for number, step in enumerate(self.steps)
        ]

        def run(tensors: list[Any], addresses: list[int]) -> Any:
            for step, spent in steps:
                step(tensors, addresses)
                for root in spent:
                    tensors[root] = None
            return get(tensors)

        return partial(driver.in_context, self.index, run)


def record(
    function: Callable[..., Any], arguments: Any, inputs: Sequence[Tensor], index: int, stream: int
) -> tuple[Any, Step | None]:
    """`function(*arguments)`, and its plan if it can have one. `inputs` are their tensors."""
    recording, refusals = _Recording(inputs, index, stream), list[str]()

    def hear(event: str, *details: Any) -> Any:
        try:
            return None if refusals else getattr(recording, event)(*details)
        except _NoPlan as refusal:  # the run goes on
            refusals.append(str(refusal))
            logger.info("%s is not replayed: %s.", function.__qualname__, refusal)
            return None

    with driver.heard_by(hear), compat.after_each_op(partial(hear, "op")):
        result = function(*arguments)
    return result, hear("plan", result)
