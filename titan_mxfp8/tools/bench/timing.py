"""Clocks: for a whole step, and for each kernel in it."""

import math
import statistics
from collections.abc import Callable, Sequence

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from titan_mxfp8.hosts.titan.stopwatch import Stopwatch

_FEWEST_TURNS = 5


def _timed(step: Callable[[], object], device: torch.device, warm_up: int, repeats: int) -> float:
    for _ in range(warm_up):
        step()
    stopwatch = Stopwatch(device)
    for _ in range(repeats):
        step()
    stopwatch.lap()
    return stopwatch.milliseconds()[0] / repeats


def repeats_in(seconds: float, step: Callable[[], object], device: torch.device) -> int:
    """About how many calls fill `seconds`, and at least two."""
    return max(2, math.ceil(seconds * 1e3 / _timed(step, device, 1, 2)))


def milliseconds(step: Callable[[], object], device: torch.device, seconds: float) -> float:
    """The mean time of a call, host time included where the GPU has to wait for it.

    Half of `seconds` is a warm-up that runs straight into the timed half: a GPU at its power
    limit slows down under load, so a short burst reads too fast. An H100 also corrects its clock
    about once a second, so a shorter half may catch or miss the dip.
    """
    # A model wakes autograd's thread once a backward pass. Here it would be once a layer.
    with torch.autograd.set_multithreading_enabled(False):
        repeats = repeats_in(seconds / 2, step, device)
        return _timed(step, device, repeats, repeats)


def medians(
    steps: Sequence[Callable[[], object]], device: torch.device, seconds: float
) -> list[float]:
    """`milliseconds` for long steps, of which few fit, called in turns.

    One pause of Python's garbage collector would move their mean by a fifth. In turns, a host
    whose speed drifts does so for all.
    """

    def turn() -> None:
        for step in steps:
            step()

    with torch.autograd.set_multithreading_enabled(False):
        turns = max(math.ceil(seconds * 1e3 / 2 / _timed(turn, device, 1, 1)), 1)
        for _ in range(turns - 2):
            turn()
        stopwatch = Stopwatch(device)
        for step in [*steps] * max(turns, _FEWEST_TURNS if seconds else 1):
            step()
            stopwatch.lap()
    times = stopwatch.milliseconds()
    return [statistics.median(times[index :: len(steps)]) for index in range(len(steps))]


def launches(
    step: Callable[[], object], device: torch.device, repeats: int
) -> list[tuple[str, float]]:
    """The name and milliseconds of each kernel of `repeats` calls, in order. On a CPU, each op."""
    on_gpu = device.type == "cuda"
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as trace:
        _timed(step, device, 0, repeats)
    kind = DeviceType.CUDA if on_gpu else DeviceType.CPU
    events = [event for event in trace.events() if event.device_type == kind]
    events.sort(key=lambda event: event.time_range.start)
    return [
        (event.name, (event.time_range.elapsed_us() if on_gpu else event.self_cpu_time_total) / 1e3)
        for event in events
    ]


def device_ms(step: Callable[[], object], device: torch.device, repeats: int = 20) -> float:
    """The mean time of a call's kernels, without the host's."""
    return sum(ms for _, ms in launches(step, device, repeats)) / repeats
