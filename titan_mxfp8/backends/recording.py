"""Watches one run of a pass, and makes the plan that repeats it on other tensors.

A plan's steps share a list of cells: first the input tensors, then constants and all that the steps
make. A second list has the address of each cell's tensor.
"""

import ctypes
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import compat
from . import driver
from .compiler import checked
from .replay import CONSTANTS, heard_by
from .structs import TensorMap

logger = logging.getLogger(__name__)
Step = Callable[[list[Any], list[int]], Any]
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # with the shape and the strides

_MAP_BYTES = 128
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# A plan calls these again. No value and no autocast changes the layout of their results.
REPEATED = {"clone", "contiguous", "reshape", "to", "_to_copy", "zeros", "new_zeros", "cumsum"}
REPEATED |= {"zero_", "fill_", "copy_", "add_", "cat"}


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


def _layout(x: Tensor) -> Layout:
    return tuple(x.shape), x.stride(), x.dtype


def _view(distance: int, shape: Any, strides: Any, dtype: torch.dtype, parts: Any) -> Tensor:
    (base,) = parts
    offset = (_start(base) + distance) // dtype.itemsize
    if dtype == base.dtype:
        return base.detach().as_strided(shape, strides, offset)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, shape, strides)


def _call(op: Any, names: list[str], parts: Iterable[Any]) -> Any:
    args, values = parts
    return op(*args, **dict(zip(names, values, strict=True)))


class _Memory(NamedTuple):
    """A storage, and the tensor through which a plan reaches it."""

    span: range  # its addresses
    cell: int
    start: int  # of that tensor, in bytes
    layout: Layout


class _Recording:
    """Hears each op and launch. It holds no tensor, so the run frees them as it always does."""

    def __init__(self, inputs: Sequence[Tensor], index: int, stream: int) -> None:
        self.index, self.stream = index, stream
        self.inputs = {id(x): cell for cell, x in enumerate(inputs)}
        self.cells: list[Any] = [None] * len(inputs)  # as a replay finds them: the constants
        self.memories: dict[int, _Memory] = {}  # by storage
        self.maps: dict[bytes, tuple[Any, ...]] = {}
        self.steps: list[tuple[list[tuple[Any, ...]], Step]] = []  # each after its allocations
        self.allocations: list[tuple[Any, ...]] = []  # before the next step
        self.last_uses: dict[int, int] = {}  # the step, for each cell
        self.untouched: set[int] = set()  # the allocations that no kernel or op has taken
        for cell, x in enumerate(inputs):
            self._place(x, cell)
        self.first_new, self.last_allocation = len(inputs), 0

    def _place(self, x: Tensor, cell: int) -> range:
        first = x.data_ptr() - _start(x)
        span = range(first, first + x.untyped_storage().nbytes())
        self.memories[compat.storage_id(x)] = _Memory(span, cell, _start(x), _layout(x))
        return span

    def _use(self, cell: int) -> int:
        self.last_uses[cell] = len(self.steps)
        return cell

    def _new_cell(self, constant: Any = None) -> int:
        self.cells.append(constant)
        return len(self.cells) - 1

    def _add(self, step: Step) -> None:
        self.steps.append((self.allocations, step))
        self.allocations = []

    def _computed(self, make: Callable[[Any], Any], parts: list[int], is_new: bool = False) -> int:
        cell, parts = self._use(self._new_cell()), [self._use(part) for part in parts]

        def step(cells: list[Any], addresses: list[int]) -> None:
            cells[cell] = make(map(cells.__getitem__, parts))
            if is_new:
                addresses[cell] = cells[cell].data_ptr()

        self._add(step)
        return cell

    def _cell_of(self, value: Any) -> int:
        """Where a replay will have the counterpart of `value`."""
        kind = type(value)
        if kind in CONSTANTS or kind in (torch.memory_format, torch.layout):
            return self._new_cell(value)
        if isinstance(value, tuple) and CONSTANTS.issuperset(map(type, value)):
            return self._new_cell(value)
        if isinstance(value, tuple | list):
            make = partial(tuple.__new__, kind) if hasattr(kind, "_fields") else kind
            return self._computed(make, [self._cell_of(item) for item in value])
        if id(value) in self.inputs:
            return self.inputs[id(value)]
        if kind is not Tensor or compat.storage_id(value) not in self.memories:
            raise _NoPlan(f"it uses a {kind.__name__} that it was not given")
        _, cell, start, layout = self.memories[compat.storage_id(value)]
        if (_start(value), _layout(value)) == (start, layout) and cell >= self.first_new:
            return cell
        return self._computed(partial(_view, _start(value) - start, *_layout(value)), [cell])

    def _locate(self, address: int) -> tuple[int, int]:
        """The cell of a tensor, and the distance from that."""
        found = [memory for memory in self.memories.values() if address in memory.span]
        if len(found) != 1:
            raise _NoPlan(f"a kernel takes an address that lies in {len(found)} of its tensors")
        self.untouched.discard(found[0].cell)
        return self._use(found[0].cell), address - found[0].span.start - found[0].start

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
            cell = self._use(self._new_cell())
            self.allocations.append((cell, *_layout(result)))
            self.untouched.update([cell] if result.numel() else [])
        elif name in REPEATED:
            parts = [self._cell_of(args), self._cell_of([*kwargs.values()])]
            cell = self._computed(partial(_call, op, [*kwargs]), parts, is_new)
            if not is_new:
                self.untouched.discard(self.memories[compat.storage_id(result)].cell)
        else:
            raise _NoPlan(f"it calls {op}")
        self._check_place(result.device)
        if is_new:
            span, self.last_allocation = self._place(result, cell), self.last_uses[cell]
            for storage, (old, other, _, _) in list(self.memories.items()):
                if other != cell and max(old.start, span.start) < min(old.stop, span.stop):
                    del self.memories[storage]  # it has been freed

    def tensor_map(self, encoded: bytes, address: int, *rest: Any) -> None:
        self.maps[encoded] = address, rest

    def launch(self, arguments: Any, device: torch.device, prepare: Callable[..., Any]) -> None:
        self._check_place(device)
        own = type(arguments).from_buffer_copy(arguments)
        raw, enqueue = memoryview(own).cast("B"), prepare(own)
        words = raw.cast("Q")
        index, encode, pointers, maps = self.index, driver.encoded_map, [], []
        mapped: dict[int, int] = {}
        for offset, kind in _address_fields(type(own)):
            if kind is not TensorMap:
                if words[offset // 8] not in (0, driver.stream_counters(index, self.stream)):
                    pointers.append((offset // 8, *self._locate(words[offset // 8])))
            elif any(field := raw[offset : offset + _MAP_BYTES]):
                address, rest = self.maps.get(bytes(field), (0, ()))
                maps.append((offset, field, *self._locate(address), rest))

        def step(cells: list[Any], addresses: list[int]) -> None:
            for word, cell, distance in pointers:
                words[word] = addresses[cell] + distance
            for offset, field, cell, distance, rest in maps:
                if mapped.get(offset) != addresses[cell]:  # the allocator often repeats itself
                    field[:] = encode(index, addresses[cell] + distance, *rest)
                    mapped[offset] = addresses[cell]
            if (status := enqueue())[0]:
                checked(status)

        self._add(step)

    def triton(self, launcher: Callable[..., None], arguments: Sequence[Any]) -> None:
        """Triton chose the kernel by types and alignments, which a plan's key also fixes."""
        self._check_place(arguments[0].device)
        tensors = [(at, x) for at, x in enumerate(arguments) if isinstance(x, Tensor)]
        pointers = [(at, *self._locate(x.data_ptr())) for at, x in tensors]
        own, stream = [0 if isinstance(x, Tensor) else x for x in arguments], self.stream

        def step(cells: list[Any], addresses: list[int]) -> None:
            for at, cell, distance in pointers:
                own[at] = addresses[cell] + distance
            launcher(*own, stream=stream)

        self._add(step)

    def plan(self, result: Any) -> Step:
        """It frees each tensor after its last use, which is no later than the run did."""
        if self.untouched:
            raise _NoPlan("only a kernel that a plan cannot see fills a tensor")
        last = self._cell_of(result)
        if self.allocations:
            self._add(lambda cells, addresses: None)
        self.last_uses.pop(last, None)
        blank, empty = self.cells[self.first_new :], compat.empty_on_current_gpu
        steps = [(allocations, step, list[int]()) for allocations, step in self.steps]
        for cell, number in self.last_uses.items():
            if number < self.last_allocation:  # the others go when it returns
                steps[number][2].append(cell)

        def run(cells: list[Any], addresses: list[int]) -> Any:
            cells += blank
            addresses += blank
            for allocations, step, spent in steps:
                for cell, shape, strides, dtype in allocations:
                    cells[cell] = new = empty(shape, strides, dtype)
                    addresses[cell] = new.data_ptr()
                step(cells, addresses)
                for cell in spent:
                    cells[cell] = new = None
            return cells[last]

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

    with heard_by(hear), compat.after_each_op(partial(hear, "op")):
        result = function(*arguments)
    return result, hear("plan", result)
