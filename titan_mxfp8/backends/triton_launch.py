"""Launches a Triton kernel so that a replay can repeat it."""

from typing import Any

import torch
from torch import Tensor

from .replay import listener


def launch(kernel: Any, grid: tuple[int, int, int], first: Tensor, *rest: Any) -> None:
    with torch.cuda.device_of(first):
        compiled = kernel[grid](first, *rest)
    if hear := listener():
        hear("triton", compiled[grid], (first, *rest))
