"""Streams for the transfers that run beside GEMMs."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

from .. import compat
from .interface import InFlight

T = TypeVar("T")
PAUSE = 16_000  # cycles, or about 10 microseconds


def give_way(device: torch.device) -> None:
    """To the collective just started. A GEMM that got the SMs first would keep them to its end."""
    if device.type == "cuda":
        compat.pause_stream(PAUSE)


def urgent_stream(device: torch.device) -> torch.cuda.Stream:
    """Of high priority, or a GEMM's waiting blocks would take each SM that it might get."""
    return torch.cuda.Stream(device, priority=-1)


_side_stream = cache(urgent_stream)


def aside(work: Callable[[], T], device: torch.device) -> InFlight[T]:
    """Queues `work` on another stream. It must hold the tensors that it reads."""
    if device.type != "cuda":
        result = work()
        return lambda: result
    (side := _side_stream(device)).wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(side):
        result = work()
    done = side.record_event()

    def wait(_alive: object = work) -> T:
        done.wait(torch.cuda.current_stream(device))
        return result

    return wait
