"""Runs the Hopper backend on CPU tensors, over a driver that only writes down each launch."""

import ctypes
import hashlib
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from unittest import mock

import torch
from triton.runtime import JITFunction

from titan_mxfp8 import backends, compat
from titan_mxfp8.backends import driver, hopper

COUNTERS = 64  # plus the stream


class Driver:
    CUstream = int

    def __init__(self):
        self.launches, self.stream, self.is_capturing = [], 0, False
        self.direct = 0  # the launches that no plan made

    def cuCtxGetCurrent(self):
        return 0, "context"

    def cuLaunchKernel(self, function, *rest):
        """Reads the arguments as the driver would."""
        *shape, pointers, _ = rest
        kernel = function[0]
        addresses = (ctypes.c_uint64 * len(kernel._fields_)).from_address(pointers)
        fields = zip(addresses, kernel._fields_, strict=True)
        data = [ctypes.string_at(at, ctypes.sizeof(kind)) for at, (_, kind) in fields]
        self.launches.append((function, shape, data))
        return (0,)


class Compiled:
    """What Triton returns from a launch. It takes tensors or their addresses."""

    def __init__(self, fake, name):
        self.fake, self.name = fake, name

    def __getitem__(self, grid):
        def launch(*arguments, stream):
            data = [x.data_ptr() if isinstance(x, torch.Tensor) else x for x in arguments]
            self.fake.launches.append((self.name, (*grid, stream), data))

        return launch


@cache
def _load(index, kernel, constants, large_shared):
    offsets = tuple(getattr(kernel, name).offset for name, _ in kernel._fields_)
    return (kernel, constants), "context", offsets


@lru_cache(maxsize=16384)
def _encoded_map(index, address, item_size, layout, *sizes):
    rest = hashlib.sha512(repr((item_size, layout(item_size, *sizes))).encode()).digest()
    return address.to_bytes(64, "little") + rest


def _empty(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype)


@contextmanager
def dry_hopper():
    fake = Driver()

    def current_stream(index):
        return fake.stream

    def stream_counters(index, stream):
        return COUNTERS + stream

    def load(*kernel):
        fake.direct += 1
        return _load(*kernel)

    def run_triton(kernel, *arguments, grid, warmup):
        fake.direct += 1
        compiled = Compiled(fake, kernel.__name__)
        compiled[grid](*arguments, stream=fake.stream)
        return compiled

    shared = {"current_stream": current_stream, "stream_counters": stream_counters}
    replacements = {
        driver: shared | {"driver": fake, "_load": load, "encoded_map": _encoded_map},
        hopper: shared | {"_resident_blocks": lambda device: 132},
        compat: {"empty_on_current_gpu": _empty},
        backends: {"best_backend": lambda device: ("hopper", ""), "verify": lambda *_: None},
        JITFunction: {"run": run_triton},
        torch.cuda: {
            "is_current_stream_capturing": lambda: fake.is_capturing,
            "current_device": lambda: 0,
        },
        torch._C: {
            "_cuda_isCurrentStreamCapturing": lambda: fake.is_capturing,
            "_cuda_getDevice": lambda: None,  # the index of the CPU
            "_cuda_getCurrentRawStream": current_stream,
        },
    }
    replacements[driver]["_primary_context"] = lambda index: "context"
    with ExitStack() as stack:
        for module, names in replacements.items():
            stack.enter_context(mock.patch.multiple(module, create=True, **names))
        stack.callback(backends.select.cache_clear)
        backends.select.cache_clear()
        yield fake
