"""A rehearsal's results as text."""

from collections.abc import Callable
from typing import Any

from titan_mxfp8.tools.tables import table

from .wire import KINDS, LINKS, SMS, Wire

Result = dict[str, Any]


def speed_up(arms: dict[str, Result]) -> float | None:
    ours, theirs = (arms.get(arm, {}).get("step_ms") for arm in ("mxfp8", "bf16"))
    return theirs / ours if ours and theirs else None


def as_text(arms: dict[str, Result], gpus: int, wire: Wire) -> str:
    ran = {arm: result for arm, result in arms.items() if result["step_ms"]}
    device = next(iter(arms.values()))["device"]

    def row(label: str, read: Callable[[Result], Any]) -> dict[str, Any]:
        return {"": label, **{arm: read(result) for arm, result in ran.items()}}

    rows = [
        row("step, ms", lambda result: result["step_ms"]),
        row("tokens a second per GPU", lambda result: result["tokens_per_second"]),
        row("peak GiB", lambda result: result["peak_gib"]),
    ]
    for kind, link in ((kind, link) for kind in KINDS for link in LINKS):
        if any(result["bytes"][kind][link] for result in ran.values()):
            rows.append(row(f"GB sent: {kind}, {link}", lambda r: r["bytes"][kind][link] / 1e9))  # noqa: B023
    for part in next(iter(ran.values()), {}).get("split_ms", ()):
        rows.append(row(f"ms: {part}", lambda result: result["split_ms"][part]))  # noqa: B023
    if device != "CPU" and any(result["tokens_ms"] for result in ran.values()):
        rows.append(row("tokens on the wire, ms", lambda result: result["tokens_ms"]))
        rows.append(row("of which exposed", lambda result: result["exposed_tokens_ms"]))

    lines = [
        f"One rank of {gpus}, on {device}. Every peer mirrors it, and the routing is even.",
        "",
    ]
    lines += [table(rows), ""] if ran else []
    if (ratio := speed_up(arms)) and device != "CPU":
        lines.append(f"MXFP8 is {ratio:.2f} times as fast as bf16.")
    lines += [f"{arm} {_verdict(result)}" for arm, result in arms.items()]
    return "\n".join([*lines, _caveat(device, wire)])


def _verdict(result: Result) -> str:
    if result["step_ms"] is None:
        state = "ran out of memory"
    else:
        state = "fits" if result["fits"] else "does not fit"
        state += f": it takes {result['peak_gib']:.1f} of {result['room_gib']:.0f} GiB"
    state += ", as a CUDA graph" * result.get("cuda_graph", False)
    return f"{state}." + f" Try: {'; '.join(result['to_fit'])}." * (not result["fits"])


def _caveat(device: str, wire: Wire) -> str:
    if device == "CPU":
        return "There is no GPU. The bytes hold; the times and the memory say nothing about one."
    if not wire.takes_time:
        return (
            "The wire is left out, so a real job is slower. Kernels, memory and the host are real."
        )
    return (
        f"The wire is a model: a collective holds {SMS} SMs, at {wire.nvlink:g} GB/s within a node "
        f"of {wire.gpus_per_node} and {wire.network:g} GB/s between nodes. Kernels, memory and the "
        "host are real."
    )
