"""Times training steps without making the host wait between them."""

import time
from itertools import pairwise
from typing import Any

import torch


class Stopwatch:
    """It starts at once."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.marks: list[Any] = []
        self.lap()

    def lap(self) -> None:
        mark = torch.cuda.Event(enable_timing=True) if self.on_gpu else time.perf_counter() * 1e3
        self.marks.append(mark)
        if self.on_gpu:
            self.marks[-1].record()

    def milliseconds(self) -> list[float]:
        """Of each lap."""
        if not self.on_gpu:
            return [end - start for start, end in pairwise(self.marks)]
        self.marks[-1].synchronize()
        return [start.elapsed_time(end) for start, end in pairwise(self.marks)]
