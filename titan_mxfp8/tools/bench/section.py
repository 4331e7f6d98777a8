"""What a section is: a module with `run(settings) -> Iterator[Row]`.

A row's keys are its table's columns. Most sections get their rows from `race`.
"""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .timing import milliseconds

Row = dict[str, Any]
Step = Callable[[], Any]
OURS = "ours"
RATIO = "time / ours"
# Relative error. A whole layer in FP8 is about 0.07 from bf16, and a wrong one is near 1.
TOLERANCE = 0.12
CAST_TOLERANCE = 0.03  # one cast to e4m3 gives 0.027


class Shape(NamedTuple):
    name: str
    tokens: int
    dim: int
    hidden: int
    experts: int
    top_k: int


LAYERS = (
    Shape("dsv3-16b", 16384, 2048, 1408, 64, 6),
    Shape("qwen3-30b", 16384, 2048, 768, 128, 8),
    Shape("dsv3-671b", 8192, 7168, 2048, 32, 8),
    Shape("llama4", 32768, 5120, 8192, 4, 1),
)
GPT_OSS = Shape("gpt-oss-20b", 16384, 2880, 2880, 32, 4)
TINY = Shape("tiny", 128, 64, 96, 4, 2)


@dataclass(frozen=True)
class Settings:
    device: torch.device
    seconds: float = 2.0  # for each timing, warm-up included
    shapes: Sequence[Shape] = ()  # the user's; a section has its own defaults. TINY on a CPU.
    arms: Sequence[str] = ()  # run only these, and ours

    def runs(self, arm: str) -> bool:
        return not self.arms or arm in (OURS, *self.arms)


def describe(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 200, placeholder=" ...")


def relative_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The worst of the results' relative Frobenius errors. NaN if any is."""
    with torch.no_grad():
        errors = [
            (a.float() - e).norm() / e.norm(dtype=torch.float32).clamp(min=1e-30)
            for a, e in zip(actual, expected, strict=True)
        ]
    return torch.stack(errors).max().item()


def race(
    settings: Settings,
    case: str,
    arms: Mapping[str, Callable[[], Step]],
    error: Callable[[Any], float],
    *,
    tolerance: float = TOLERANCE,
    figures: Callable[[Any, float], Row] = lambda step, ms: {},
    clock: Callable[[Step, torch.device, float], float] = milliseconds,
) -> Iterator[Row]:
    """Check and time the ways to do one job. An arm that fails gets a note in place of a time.

    An arm builds its step; `OURS` comes first. `error` judges what a step returns, and
    `tolerance` bounds it for ours. `figures(step, ms)` adds columns.
    """

    def measure(name: str) -> Row:
        step = arms[name]()
        off = error(step())
        if not off <= (tolerance if name == OURS else TOLERANCE):
            return {"error": off, "note": "wrong result, so not timed"}
        ms = clock(step, settings.device, settings.seconds)
        return {"ms": ms, RATIO: None, **figures(step, ms), "error": off}

    ours = None
    for name in arms:
        if not settings.runs(name):
            continue
        try:
            row = measure(name)
        except Exception as failure:
            row = {"note": f"cannot run: {describe(failure)}"}
        if name == OURS:
            ours = row.get("ms")
        if ours and "ms" in row:
            row[RATIO] = row["ms"] / ours
        yield {"case": case, "arm": name, **row}
