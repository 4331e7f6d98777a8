"""The local work around FSDP's all-gather of a weight. Rates count bytes read plus written."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from titan_mxfp8.backends import select
from titan_mxfp8.backends.reference import dequantize
from titan_mxfp8.formats import MX, Tiles, empty_tiles
from titan_mxfp8.weights.all_gather import place

from .ceilings import copy_rate, nbytes
from .section import CAST_TOLERANCE, LAYERS, OURS, Row, Settings, Shape, race, relative_error
from .training import normal

RANKS = (2, 8)


def _race(
    settings: Settings, case: str, weight: Tensor, arms: dict[str, tuple[Callable, Tensor | MX]]
) -> Iterator[Row]:
    """Each arm is a function and the form of `weight` that it reads."""

    def error(result: Tensor | MX) -> float:
        return relative_error(
            [dequantize(result) if isinstance(result, tuple) else result], [weight]
        )

    def figures(step: partial, ms: float) -> Row:
        rate = nbytes(step.args[0], step()) / ms / 1e9
        return {
            "TB/s": rate,
            "% of copy": 100 * rate / copy_rate(settings.device, settings.seconds),
        }

    steps = {name: partial(partial, work, x) for name, (work, x) in arms.items()}
    return race(settings, case, steps, error, tolerance=CAST_TOLERANCE, figures=figures)


def _all_gather(settings: Settings, shape: Shape) -> Iterator[Row]:
    w_EHD = normal(settings.device, shape.experts, shape.hidden, shape.dim)
    backend = select(settings.device)

    def cast(shard: Tensor) -> Tiles:
        tiles = Tiles(*empty_tiles(*shard.shape, shard.device))  # type: ignore[call-arg]
        flat = tiles.scales.zero_().view(-1), tiles.values.view(torch.uint8).view(-1)
        backend.cast_shards([(shard, place(shard.shape, 0, 0, 1, 0, 0))], *flat)
        return tiles

    for ranks in RANKS:
        shard = w_EHD.chunk(ranks)[0].float()
        case = f"{shape.name}, before, {len(shard)} of {shape.experts} experts"
        yield from _race(
            settings, case, shard, {OURS: (cast, shard), "bf16 gather": (Tensor.bfloat16, shard)}
        )

    def lay_out(gathered: Tensor | Tiles) -> MX:
        return select(settings.device).weight([gathered])[0]

    arms = {OURS: (lay_out, cast(w_EHD)), "bf16 gather": (lay_out, w_EHD)}
    yield from _race(settings, f"{shape.name}, after", w_EHD, arms)  # type: ignore[arg-type]


def run(settings: Settings) -> Iterator[Row]:
    for shape in settings.shapes or LAYERS:
        yield from _all_gather(settings, shape)
