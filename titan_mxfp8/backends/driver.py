"""Loads kernels and launches them on torch's current stream, through the CUDA driver."""

import ctypes
import struct
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, lru_cache
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from .compiler import cached_cubin, checked

C_TYPES = {torch.bfloat16: "bf16", torch.float32: "float", torch.float8_e4m3fn: "e4m3"}
C_TYPES |= {torch.int32: "int", torch.int64: "i64"}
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
    return nullcontext() if driver.cuCtxGetCurrent()[1] == context else _pushed(context)


@cache
def _function(
    index: int, name: str, constants: tuple[Any, ...], large_shared: int
) -> driver.CUfunction:
    spelled = [str(c).lower() if isinstance(c, bool) else str(C_TYPES.get(c, c)) for c in constants]
    kernel = f"{name}<{', '.join(spelled)}>" if constants else name
    major, minor = torch.cuda.get_device_capability(index)
    module = checked(driver.cuModuleLoadData(cached_cubin(kernel, f"sm_{major}{minor}a")))
    (function,) = checked(driver.cuModuleEnumerateFunctions(1, module))
    checked(driver.cuFuncLoad(function))
    if large_shared:  # a kernel has to ask for more than 48 KiB, its static arrays included
        attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, attribute, large_shared))
    return function


def _word(field: Tensor | float | None) -> int:
    if type(field) is float:
        return struct.unpack("i", struct.pack("f", field))[0]
    return 0 if field is None else field.data_ptr()  # type: ignore[union-attr]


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

    Tensors pass as pointers, and None as null. A tuple is a struct of 64-bit fields. A lone
    integer also serves a narrower parameter, which the driver reads from its first bytes.
    """
    if not blocks:
        return
    fields: list[Any] = []
    starts = []
    for argument in arguments:
        starts.append(8 * len(fields))
        fields += argument if type(argument) is tuple else (argument,)
    words = array("q", [field if isinstance(field, int) else _word(field) for field in fields])
    base = words.buffer_info()[0]
    pointers = array("Q", [base + start for start in starts])
    index = device.index
    with _context(index):
        function = _function(index, name, constants, shared if shared > 32 * 1024 else 0)
        stream = torch._C._cuda_getCurrentRawStream(index)
        shape = (blocks, 1, 1, threads, 1, 1)
        checked(
            driver.cuLaunchKernel(function, *shape, shared, stream, pointers.buffer_info()[0], 0)
        )


@lru_cache(maxsize=4096)  # the allocator hands out the same addresses step after step
def tensor_map(
    device: torch.device,
    address: int,
    item_size: int,
    sizes: tuple[int, int, int, int],
    byte_strides: tuple[int, int, int],
    box: tuple[int, int],
) -> tuple[int, ...]:
    """A TMA map, innermost axis first, whose box is swizzled lines of 128 bytes."""
    with _context(device.index):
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
    return tuple((ctypes.c_int64 * 16).from_address(encoded.getPtr()))
