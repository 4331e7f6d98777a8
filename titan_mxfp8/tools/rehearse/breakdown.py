"""Where a step's time goes: kernels by kind, waiting for the wire, and waiting for the host."""

import json
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from titan_mxfp8.resources import folder

WIRE, HOST = "waiting for the wire", "waiting for the host"
_OURS = "|".join(path.stem for path in folder("kernels").glob("*.cu"))
_PATTERNS = {  # the first that matches a kernel's name gives its kind
    WIRE: r"^void hold<",
    "the mirror's copies": "BitwiseXor",
    "MXFP8 GEMMs": r"^void grouped_gemm<",
    "other MXFP8 kernels": rf"^(void )?({_OURS})[<(]",
    "attention": "flash|fmha|sdpa|triton_tem.*flex",
    "other GEMMs": "nvjet|cutlass|gemm|cublas",
    "optimizer and FSDP": "multi_tensor|chunk_cat|split_with_sizes",
    "other kernels": "",
}
_TRANSFERS = re.compile(r"^void hold<|^(void )?fetch_|BitwiseXor")
KINDS = [*list(_PATTERNS)[1:], WIRE, HOST]


class Kernel(NamedTuple):
    name: str
    start_ms: float
    ms: float


def kernels_of(step: Callable[[], object]) -> list[Kernel]:
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # there is only one cycle
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        step()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as scratch:  # `trace.events()` takes many times as long
        trace.export_chrome_trace(path := f"{scratch}/trace.json")
        events = json.loads(Path(path).read_bytes())["traceEvents"]
    on_gpu = [e for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    return [Kernel(e["name"], e["ts"] / 1e3, e["dur"] / 1e3) for e in on_gpu]


def split(kernels: Iterable[Kernel], step_ms: float) -> dict[str, float]:
    """Parts that add up to `step_ms`, the time of a step that no profiler slowed down.

    Kernels that run side by side share that time. The wire counts only while nothing else runs.
    """
    kind_of: dict[str, str] = {}
    edges = []
    for name, start, ms in kernels:
        if name not in kind_of:
            kind_of[name] = next(k for k, pattern in _PATTERNS.items() if re.search(pattern, name))
        edges += [(start, 1, kind_of[name]), (start + ms, -1, kind_of[name])]

    parts, running, now = dict.fromkeys(KINDS, 0.0), Counter[str](), 0.0
    for time, change, kind in sorted(edges):
        busy = [k for k, count in running.items() if count > 0 and k != WIRE]
        for own in busy or [WIRE] * (running[WIRE] > 0):
            parts[own] += (time - now) / max(len(busy), 1)
        running[kind] += change
        now = time
    total = sum(parts.values())
    parts[HOST] = max(step_ms - total, 0.0)
    return {kind: ms * step_ms / max(total, step_ms) for kind, ms in parts.items()}


def exposed_tokens_ms(kernels: Iterable[Kernel]) -> float:
    """The time in which tokens are on the wire and nothing is computed.

    A transfer lasts from its clock's start to the end of its hold. The copies are a part of it.
    """
    edges, began = [], 0.0
    for name, start, ms in sorted(kernels, key=lambda kernel: kernel.start_ms):
        if name.startswith("void hold<true, true>"):
            began = start
        elif name.startswith("void hold<true, false>"):
            edges += [(began, 1, 0), (start + ms, -1, 0)]
        elif not _TRANSFERS.search(name):
            edges += [(start, 0, 1), (start + ms, 0, -1)]
    exposed, now, travelling, computing = 0.0, 0.0, 0, 0
    for time, travels, computes in sorted(edges):
        exposed += (time - now) * (travelling > 0 and not computing)
        now, travelling, computing = time, travelling + travels, computing + computes
    return exposed


def by_name(kernels: Iterable[Kernel], most: int = 50) -> dict[str, float]:
    totals: dict[str, float] = {}
    for name, _, ms in kernels:
        totals[name[:160]] = totals.get(name[:160], 0.0) + ms
    return dict(Counter(totals).most_common(most))
