"""Loads kernels and launches them on torch's current stream, through the CUDA driver."""

import ctypes
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import torch
from cuda.bindings import driver

from ..compat import current_stream
from .compiler import architecture, cached_cubin, checked
from .replay import listener
from .structs import TensorMap

_C_NAMES = {torch.bfloat16: "bf16", torch.float32: "float", torch.float8_e4m3fn: "e4m3"}
_C_NAMES |= {torch.int32: "int", torch.int64: "i64"}
_TMA_TYPES = {1: "UINT8", 2: "BFLOAT16", 4: "FLOAT32"}


def driver_version() -> str:
    """The newest CUDA that the driver serves."""
    version = checked(driver.cuDriverGetVersion())
    return f"{version // 1000}.{version % 1000 // 10}"


@cache
def _primary_context(index: int) -> driver.CUcontext:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))


@contextmanager
def _context(index: int) -> Iterator[None]:
    """Another device may be current, and autograd's threads may have no context at all."""
    checked(driver.cuCtxPushCurrent(_primary_context(index)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def in_context(index: int, function: Callable[..., Any], *arguments: Any) -> Any:
    if driver.cuCtxGetCurrent()[1] == _primary_context(index):
        return function(*arguments)
    with _context(index):
        return function(*arguments)


def spell(name: str, *constants: Any) -> str:
    """`name<constants>` in C++. A tuple among them is the name and the constants of a template."""

    def word(constant: Any) -> str:
        if isinstance(constant, tuple):
            return spell(*constant)
        return str(constant).lower() if type(constant) is bool else _C_NAMES.get(constant, constant)

    return f"{name}<{', '.join(map(word, constants))}>" if constants else name


@cache
def _load(
    index: int, kernel: Any, constants: tuple[Any, ...], large_shared: int
) -> tuple[driver.CUfunction, driver.CUcontext, tuple[int, ...]]:
    """The function, its context, and where each of its arguments lies in their struct."""
    arch = architecture(*torch.cuda.get_device_capability(index))
    symbol, cubin = cached_cubin(spell(kernel.__name__, *constants), arch)
    with _context(index):
        module = checked(driver.cuModuleLoadData(cubin))
        function = checked(driver.cuModuleGetFunction(module, symbol))
        if large_shared:  # a kernel has to ask for more than 48 KiB
            attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, attribute, large_shared))
    offsets = tuple(getattr(kernel, name).offset for name, _ in kernel._fields_)
    return function, _primary_context(index), offsets


@lru_cache(maxsize=4096)  # Python, too, hands out the same addresses
def _pointers(base: int, offsets: tuple[int, ...]) -> tuple[int, array]:
    """The address of a list of the arguments' addresses, and what keeps that list alive."""
    pointers = array("Q", [base + offset for offset in offsets])
    return pointers.buffer_info()[0], pointers


def launch(
    arguments: Any,
    constants: tuple[Any, ...],
    device: torch.device,
    blocks: int,
    threads: int = 256,
    shared: int = 0,
) -> None:
    """Run the kernel that `arguments` is named after, with `constants` for its template."""
    if not blocks:
        return
    kernel: Any = type(arguments)
    index, base = device.index, ctypes.addressof(arguments)
    function, context, offsets = _load(index, kernel, constants, shared * (shared > 49152))
    (pointers, _list), stream = _pointers(base, offsets), current_stream(index)
    if driver.cuCtxGetCurrent()[1] != context:
        with _context(index):
            return launch(arguments, constants, device, blocks, threads, shared)
    result = driver.cuLaunchKernel(
        function, blocks, 1, 1, threads, 1, 1, shared, stream, pointers, 0
    )
    if result[0]:
        checked(result)
    if hear := listener():
        shape = function, blocks, 1, 1, threads, 1, 1, shared, driver.CUstream(stream)
        hear("launch", arguments, device, partial(_prepared, shape, offsets))


def _prepared(shape: tuple[Any, ...], offsets: tuple[int, ...], arguments: Any) -> Callable:
    """Launches with whatever `arguments` holds by then. The context must be current."""
    pointers, alive = _pointers(ctypes.addressof(arguments), offsets)
    enqueue = partial(driver.cuLaunchKernel, *shape, pointers, 0)
    vars(enqueue)["alive"] = arguments, alive
    return enqueue


def capture_id() -> int | None:
    """That of the CUDA graph which the current stream records. No event may cross its bounds."""
    if not torch.cuda.is_current_stream_capturing():
        return None
    status, _, number, *_ = driver.cuStreamGetCaptureInfo(torch.cuda.current_stream().cuda_stream)
    return int(checked((status, number)))


@cache
def stream_counters(index: int, stream: int) -> int:
    """The address of two int32 zeros for the kernels of one stream, which leave them so.

    They are not torch's, whose CUDA-graph pools allow no tensor to outlive a call.
    """
    with _context(index):
        counters = checked(driver.cuMemAlloc(8))
        checked(driver.cuMemsetD32Async(counters, 0, 2, stream))
    return int(counters)


# A TMA map's four sizes, its strides in bytes, and its box along the second and third axes. The
# first axis is innermost, and along it a box is one swizzled line of 128 bytes.
Layout = tuple[tuple[int, int, int, int], tuple[int, int, int], tuple[int, int]]


def tensor_map(index: int, *description: Any) -> TensorMap:
    """`encoded_map` as a field of a struct."""
    encoded = encoded_map(index, *description)
    if hear := listener():
        hear("tensor_map", encoded, *description)
    return TensorMap.from_buffer_copy(encoded)  # type: ignore[attr-defined]


@lru_cache(maxsize=16384)  # the allocator hands out the same addresses step after step
def encoded_map(
    index: int, address: int, item_size: int, layout: Callable[..., Layout], *sizes: int
) -> bytes:
    """The TMA map of `layout(item_size, *sizes)`."""
    kind, *shape = _encoding(item_size, layout, sizes)
    with _context(index):
        encoded = checked(driver.cuTensorMapEncodeTiled(kind, 4, address, *shape))
    return ctypes.string_at(encoded.getPtr(), 128)


@lru_cache(maxsize=1024)
def _encoding(item_size: int, layout: Callable[..., Layout], sizes: tuple[int, ...]) -> list[Any]:
    lengths, byte_strides, box = layout(item_size, *sizes)
    return [
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TMA_TYPES[item_size]}"),
        [driver.cuuint64_t(length) for length in lengths],
        [driver.cuuint64_t(stride) for stride in byte_strides],
        [driver.cuuint32_t(length) for length in (128 // item_size, *box, 1)],
        [driver.cuuint32_t(1)] * 4,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    ]
