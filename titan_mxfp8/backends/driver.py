"""Loads kernels and launches them on torch's current stream, through the CUDA driver."""

import ctypes
import struct
import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from .compiler import cached_cubin, checked

C_TYPES = {torch.bfloat16: "bf16", torch.float32: "float", torch.float8_e4m3fn: "e4m3"}
C_TYPES |= {torch.int32: "int", torch.int64: "i64"}
_PLAIN = frozenset((int, bool, float, bytes))
_UNCHANGED = nullcontext()
_TMA_TYPES = {1: "UINT8", 2: "BFLOAT16", 4: "FLOAT32"}


@cache
def _primary_context(index: int) -> driver.CUcontext:
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))


@contextmanager
def _pushed(context: driver.CUcontext) -> Iterator[None]:
    checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def _context(index: int) -> AbstractContextManager[None]:
    """Another device may be current, and autograd's threads may have no context at all."""
    context = _primary_context(index)
    return _UNCHANGED if driver.cuCtxGetCurrent()[1] == context else _pushed(context)


def _function(
    index: int, name: str, constants: tuple[Any, ...], large_shared: int
) -> driver.CUfunction:
    spelled = [str(c).lower() if isinstance(c, bool) else str(C_TYPES.get(c, c)) for c in constants]
    kernel = f"{name}<{', '.join(spelled)}>" if constants else name
    major, minor = torch.cuda.get_device_capability(index)
    module = checked(driver.cuModuleLoadData(cached_cubin(kernel, f"sm_{major}{minor}a")))
    (function,) = checked(driver.cuModuleEnumerateFunctions(1, module))
    checked(driver.cuFuncLoad(function))
    if large_shared:  # a kernel has to ask for more than 48 KiB
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, attribute, large_shared))
    return function


def _code(field: Any) -> str:
    return f"{len(field)}s" if type(field) is bytes else "f4x" if type(field) is float else "q"


class _Launcher:
    """One kernel on one GPU, with a buffer for its arguments that the driver copies at a launch."""

    def __init__(self, function: driver.CUfunction, arguments: tuple[Any, ...]) -> None:
        codes = ["".join(map(_code, a if type(a) is tuple else (a,))) for a in arguments]
        self.function, self.lock = function, threading.Lock()
        self.layout = struct.Struct("".join(codes))
        self.buffer = ctypes.create_string_buffer(self.layout.size)
        starts = accumulate(map(struct.calcsize, codes), initial=ctypes.addressof(self.buffer))
        self.pointers = array("Q", starts)
        self.address = self.pointers.buffer_info()[0]


_launchers: dict[tuple[Any, ...], _Launcher] = {}


def launch(
    name: str,
    constants: tuple[Any, ...],
    *arguments: Any,
    device: torch.device,
    blocks: int,
    threads: int = 256,
    shared: int = 0,
) -> None:
    """Run `name<constants>` from kernels/`name`.cu.

    Tensors pass as pointers, None as null, and bytes as they are. A tuple is a struct of 64-bit
    fields. A lone integer also serves a narrower parameter, which is read from its first bytes.
    """
    if not blocks:
        return
    fields: list[Any] = []
    for argument in arguments:
        fields += argument if type(argument) is tuple else (argument,)
    fields = [f if type(f) in _PLAIN else 0 if f is None else f.data_ptr() for f in fields]
    index = device.index
    key = index, name, constants, shared if shared > 48 * 1024 else 0
    with _context(index):
        if (launcher := _launchers.get(key)) is None:
            launcher = _launchers[key] = _Launcher(_function(*key), arguments)
        shape, stream = (blocks, 1, 1, threads, 1, 1), torch._C._cuda_getCurrentRawStream(index)
        with launcher.lock:
            launcher.layout.pack_into(launcher.buffer, 0, *fields)
            checked(
                driver.cuLaunchKernel(
                    launcher.function, *shape, shared, stream, launcher.address, 0
                )
            )


# A TMA map's four sizes, its strides in bytes, and its box along the second and third axes. The
# first axis is innermost, and along it a box is one swizzled line of 128 bytes.
Layout = tuple[tuple[int, int, int, int], tuple[int, int, int], tuple[int, int]]


def tensor_map(x: Tensor, layout: Callable[..., Layout], *options: int) -> bytes:
    """The TMA map of `layout(x.shape, x.itemsize, *options)`."""
    return _encode(x.get_device(), x.data_ptr(), x.shape, x.itemsize, layout, options)


@lru_cache(maxsize=4096)  # the allocator hands out the same addresses step after step
def _encode(
    index: int,
    address: int,
    shape: torch.Size,
    item_size: int,
    layout: Callable[..., Layout],
    options: tuple[int, ...],
) -> bytes:
    sizes, byte_strides, box = layout(shape, item_size, *options)
    with _context(index):
        encoded = checked(
            driver.cuTensorMapEncodeTiled(
                getattr(
                    driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TMA_TYPES[item_size]}"
                ),
                4,
                address,
                [driver.cuuint64_t(size) for size in sizes],
                [driver.cuuint64_t(stride) for stride in byte_strides],
                [driver.cuuint32_t(size) for size in (128 // item_size, *box, 1)],
                [driver.cuuint32_t(1)] * 4,
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    return ctypes.string_at(encoded.getPtr(), 128)
