"""The transposed operand of Hopper's weight gradient. kernels/panels.cuh has its layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .interface import BLOCK, MX, Routing

RUN, PANEL = 512, 128


class Panels(MX):
    """An `MX`, so that it passes through the layer as any backend's factor does."""

    tokens: Tensor | None  # the partner's token for each row; None if the partner is in rows


def empty_panels(R: int, widths: Sequence[int], routing: Routing) -> list[Panels]:
    """One for each width. They share their list of tokens."""
    new, E = routing.offs_E.new_empty, routing.offs_E.shape[0]
    tokens = None if routing.slot_R is None else new(R // PANEL + E, PANEL)
    outs = []
    for width in widths:
        values = new(R // PANEL + E, width, PANEL, dtype=torch.float8_e4m3fn)
        outs.append(Panels(values, new(R // RUN + E, width // BLOCK, dtype=torch.uint8)))
        outs[-1].tokens = tokens
    return outs
