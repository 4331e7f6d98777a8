"""Loads kernels and launches them on torch's current stream, through the CUDA driver."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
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
def _context(index: int) -> Iterator[None]:
    """Another device may be current, and autograd's threads may have no context at all."""
    checked(driver.cuCtxPushCurrent(_primary_context(index)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


@cache
def _function(index: int, name: str, constants: tuple[Any, ...]) -> driver.CUfunction:
    spelled = [str(c).lower() if isinstance(c, bool) else str(C_TYPES.get(c, c)) for c in constants]
    kernel = f"{name}<{', '.join(spelled)}>" if constants else name
    major, minor = torch.cuda.get_device_capability(index)
    module = checked(driver.cuModuleLoadData(cached_cubin(kernel, f"sm_{major}{minor}a")))
    (function,) = checked(driver.cuModuleEnumerateFunctions(1, module))
    checked(driver.cuFuncLoad(function))
    return function


@cache
def _allow_shared_memory(function: int, size: int) -> None:
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(driver.CUfunction(function), attribute, size))


def _word(field: Tensor | int | None) -> int:
    return field.data_ptr() if isinstance(field, Tensor) else field or 0


def _pack(argument: Any) -> Any:
    """A tuple is a struct of 64-bit fields. A lone integer also serves any narrower parameter."""
    if isinstance(argument, tuple):
        return (ctypes.c_int64 * len(argument))(*map(_word, argument))
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    if isinstance(argument, driver.CUtensorMap):
        return ctypes.c_char.from_address(argument.getPtr())
    return ctypes.c_int64(_word(argument))


def launch(
    name: str,
    constants: tuple[Any, ...],
    *arguments: Any,
    device: torch.device,
    blocks: int,
    threads: int = 256,
    shared: int = 0,
) -> None:
    """Run `name<constants>` from kernels/`name`.cu. Tensors pass as pointers, and None as null."""
    if not blocks:
        return
    packed = [_pack(argument) for argument in arguments]
    pointers = (ctypes.c_void_p * len(packed))(*map(ctypes.addressof, packed))
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    with _context(device.index):
        function = _function(device.index, name, constants)
        if shared > 48 * 1024:
            _allow_shared_memory(int(function), shared)
        shape = (blocks, 1, 1, threads, 1, 1)
        checked(
            driver.cuLaunchKernel(function, *shape, shared, stream, ctypes.addressof(pointers), 0)
        )


@lru_cache(maxsize=4096)  # the allocator hands out the same addresses step after step
def tensor_map(
    device: torch.device,
    address: int,
    item_size: int,
    sizes: tuple[int, int, int],
    byte_strides: tuple[int, int],
    box_rows: int,
) -> driver.CUtensorMap:
    """A TMA map, innermost axis first, whose box is `box_rows` swizzled rows of 128 bytes."""
    with _context(device.index):
        return checked(
            driver.cuTensorMapEncodeTiled(
                getattr(
                    driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TMA_TYPES[item_size]}"
                ),
                3,
                address,
                [driver.cuuint64_t(size) for size in sizes],
                [driver.cuuint64_t(stride) for stride in byte_strides],
                [driver.cuuint32_t(size) for size in (128 // item_size, box_rows, 1)],
                [driver.cuuint32_t(1)] * 3,
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
