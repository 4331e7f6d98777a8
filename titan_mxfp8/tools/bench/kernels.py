"""Where our layer's time goes. Each pass is set against its ceiling: a copy, or cuBLAS FP8."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from titan_mxfp8.backends import replay, select
from titan_mxfp8.backends.interface import Backend

from .arms import Layer
from .ceilings import copy_rate, fp8_rate, nbytes
from .gemm import is_gemm
from .section import LAYERS, TOLERANCE, Row, Settings, Shape, relative_error
from .timing import launches, repeats_in

METHODS = [name for name in vars(Backend) if not name.startswith("_")]
MARKER = "signbit"  # a kernel that no layer uses, launched before and after each backend call


class Call(NamedTuple):
    name: str
    flops: int
    nbytes: int  # the least that its kernels, but for a GEMM, must read and write


def _describe(method: str, args: Any, kwargs: Any, result: Any) -> Call:
    if method == "matmul":
        (R, N), C = result.shape, args[0].values.shape[1]
        is_forward = torch._C._current_autograd_node() is None
        return Call(
            f"{'forward' if is_forward else 'input gradient'}, {C} to {N}", 2 * R * N * C, 0
        )
    if method == "weight_grad":
        a, b, routing = args[:3]
        R, N, C = len(routing.slot_R), a.values.shape[1], b.values.shape[1]
        N, C = (C, N) if kwargs.get("flip") else (N, C)
        return Call(f"weight gradient, {N} x {C}", 2 * R * N * C, nbytes(a, b) + R * (N + C))
    if method == "activate_backward":  # it reads none of the partners' values, and fills no spares
        transposed = args[1].numel() * (result.pre_panels.values is not result.pre_RP.values)
        return Call(method, 0, nbytes(args[:2]) + args[0].numel() + args[1].numel() + transposed)
    return Call(method, 0, nbytes(args, kwargs, result))


@contextmanager
def _recording(device: torch.device) -> Iterator[list[Call]]:
    backend, flag = select(device), torch.zeros(1, device=device)
    calls: list[Call] = []
    inside = False

    def wrap(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def recorded(*args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            if inside:
                return method(*args, **kwargs)
            inside = True
            getattr(flag, MARKER)()
            result = method(*args, **kwargs)
            getattr(flag, MARKER)()
            inside = False
            calls.append(_describe(name, args, kwargs, result))
            return result

        return recorded

    wrapped: dict[str, Any] = {name: wrap(name, getattr(backend, name)) for name in METHODS}
    with patch.multiple(backend, **wrapped), replay.paused():
        yield calls


def _spans(kernels: list[tuple[str, float]]) -> list[list[tuple[str, float]]]:
    """The kernels between markers: in turn outside a backend call and inside one."""
    spans: list[list[tuple[str, float]]] = [[]]
    for name, ms in kernels:
        if MARKER in name:
            spans.append([])
        else:
            spans[-1].append((name, ms))
    return spans


def _profile(settings: Settings, shape: Shape) -> Iterator[Row]:
    device, layer = settings.device, Layer(shape, settings.device)
    step = layer.ours()
    if not (error := relative_error(step(), layer.eager()())) <= TOLERANCE:
        raise ArithmeticError(f"the result is wrong: its relative error is {error:.2g}")
    repeats = repeats_in(settings.seconds / 2, step, device)
    with _recording(device) as calls:
        spans = _spans(launches(step, device, 2 * repeats))
    calls = calls[len(calls) // 2 :]  # the first half warmed up
    spans = spans[-2 * len(calls) :]

    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])  # ms, and FLOPs or bytes
    for call, inside, after in zip(calls, spans[::2], spans[1::2], strict=True):
        gemm_ms = sum(ms for name, ms in inside if is_gemm(name))
        other_ms = sum(ms for name, ms in inside if not is_gemm(name))
        for name, ms, work in (
            (f"GEMM: {call.name}", gemm_ms, call.flops),
            (f"transposes: {call.name}" if call.flops else call.name, other_ms, call.nbytes),
            ("router and other ops", sum(ms for _, ms in after), 0),
        ):
            if ms:
                totals[name][0] += ms / repeats
                totals[name][1] += work / repeats

    whole = sum(ms for ms, _ in totals.values())
    for name, (ms, amount) in sorted(totals.items(), key=lambda item: -item[1][0]):
        row = {"case": shape.name, "pass": name, "ms": ms, "% of time": 100 * ms / whole}
        if amount:
            unit, ceiling = ("TFLOP/s", fp8_rate) if "GEMM" in name else ("TB/s", copy_rate)
            rate = amount / ms / 1e9
            row |= {unit: rate, "% of ceiling": 100 * rate / ceiling(device, settings.seconds)}
        yield row
    yield {"case": shape.name, "pass": "all kernels", "ms": whole}


def run(settings: Settings) -> Iterator[Row]:
    for name, unit, rate in (("cuBLAS FP8", "TFLOP/s", fp8_rate), ("copy", "TB/s", copy_rate)):
        yield {"case": "ceiling", "pass": name, unit: rate(settings.device, settings.seconds)}
    for shape in settings.shapes or LAYERS:
        torch.compiler.reset()
        yield from _profile(settings, shape)
