"""The types that the library trades in. docs/architecture.md has a glossary.

T tokens, K experts per token, R routed rows, E experts, H hidden width, P pre-activations of a row
(2H, or H with no gate), N and C the rows and columns of a weight.

Values are e4m3, and scales are e8m0 held as uint8. The last axis is contiguous, and each row of
values starts on a 16-byte boundary. "Tied" means ready for a backend's GEMM: only Hopper's ties.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 32  # values that share a scale
RUN = 512  # values whose scales Hopper ties
PANEL = 128  # rows that a weight gradient contracts in one step
MAX_EXPERTS = 8192
E4M3 = torch.float8_e4m3fn

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")
# How gate and up lie in a row of pre-activations: in turns of 32, in turns of one, or with no gate.
STRIPED, INTERLEAVED, UNGATED = "STRIPED", "INTERLEAVED", "UNGATED"


class Rows(NamedTuple):
    """Exact 1x32 blocks."""

    values: Tensor  # [R, C]
    scales: Tensor  # [R, C / 32]


class TiedRows(NamedTuple):
    """`Rows` as the left operand of a GEMM. Contiguous, unless the GEMM gathers them."""

    values: Tensor
    scales: Tensor


class Tiles(NamedTuple):
    """A weight in exact 32x32 tiles, which serve both directions."""

    values: Tensor  # [E, N, C]
    scales: Tensor  # [E, N / 32, C / 32]


class TiedTiles(NamedTuple):
    """`Tiles` as the right operand of a GEMM that contracts their last axis."""

    values: Tensor
    scales: Tensor


class Panels(NamedTuple):
    """Rows of width C as the right operand of one weight gradient.

    On Hopper they are transposed, as kernels/panels.cuh describes. Elsewhere they stay rows.
    """

    values: Tensor  # [panels, C, 128], or [R, C]
    scales: Tensor
    tokens: Tensor | None = None  # the token that each row meets in the left operand


MX = Rows | TiedRows | Tiles | TiedTiles | Panels


class Placement(NamedTuple):
    """Where one rank's part of a weight belongs, in flat buffers that several weights share."""

    values_at: int  # its values are contiguous from here
    scales_at: int  # its first tile, among those of the whole weight
    matrices: int  # its own shape
    rows: int
    width: int
    skipped_rows: int  # of that tile, before its first
    tiles_down: int  # of each matrix of the whole weight
    tiles_across: int

    @property
    def stripes(self) -> int:
        """The rows of tiles that it touches in each matrix."""
        return -(-(self.skipped_rows + self.rows) // BLOCK)

    @property
    def cuts_tiles(self) -> bool:
        return self.stripes * BLOCK != self.rows


class Routing(NamedTuple):
    """Which rows belong to which expert. Rows are sorted by expert, with no padding between them.

    With slots, rows past the last expert's are spare: nothing reads them, and they hold anything.
    """

    offs_E: Tensor | None = None  # int32: where each expert's rows end; None if one has them all
    slot_R: Tensor | None = None  # int32; None when the tokens are the rows already
    row_TK: Tensor | None = None  # int32: the inverse of slot_R, -1 for a dropped slot

    @property
    def experts(self) -> int:
        return 1 if self.offs_E is None else self.offs_E.shape[0]

    @property
    def top_k(self) -> int:
        return 1 if self.row_TK is None else self.row_TK.shape[1]


class Activation(NamedTuple):
    """`f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)`, or `f(min(up, limit))` alone.

    gpt-oss and MiniMax have `Activation("silu", alpha=1.702, limit=7.0, up_offset=1.0)`.
    """

    kind: str = "silu"  # f, one of ACTIVATIONS
    alpha: float = 1.0  # "silu" only: f(x) is x * sigmoid(alpha * x)
    limit: float | None = None
    up_offset: float = 0.0


class Gating(NamedTuple):
    """What stands between the two GEMMs of an expert. Tensors are contiguous fp32."""

    scores_TK: Tensor | None = None
    score_before: bool = False  # the score scales the expert's input, not its output
    activation: Activation = Activation()
    layout: str = STRIPED
    bias_EP: Tensor | None = None  # in that layout

    @property
    def inputs(self) -> int:
        """The pre-activations of a hidden unit."""
        return 1 if self.layout == UNGATED else 2


class HiddenGrads(NamedTuple):
    """What the backward pass of the activation gives."""

    pre_RP: TiedRows  # the gradient of the pre-activation
    pre_panels: Panels | None  # the same, for the weight gradient of gate and up
    hidden_panels: Panels | None  # the forward result, for that of down
    scores_TK: Tensor | None
    bias_EP: Tensor | None


class OutputBias(NamedTuple):
    """The bias on each expert's output. Tensors are contiguous fp32."""

    values_ED: Tensor
    scores_TK: Tensor | None  # None if they scale the expert's input


class BiasGrads(NamedTuple):
    """Of an `OutputBias`."""

    values_ED: Tensor
    scores_TK: Tensor | None


class Outboxes(NamedTuple):
    """Where each of P ranks leaves bytes for the others to read, as this rank maps them."""

    each: Sequence[Tensor]  # flat uint8
    table_P2: Tensor  # int64: each one's address, and the seat that its owner has for this rank


class Choices(NamedTuple):
    """Of V visitors, for a rank with so many experts."""

    scores_VK: Tensor  # fp32
    ids_VK: Tensor  # int32, from this rank's first expert; -1 for another rank's
    experts: int


def as_striped(x: Tensor) -> Tensor:
    """From all of gate and then all of up along axis 1, to `STRIPED`."""
    return x.unflatten(1, (2, -1, BLOCK)).transpose(1, 2).flatten(1, 3)


def empty_rows(R: int, C: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return (
        torch.empty(R, C, dtype=E4M3, device=device),
        torch.empty(R, C // BLOCK, dtype=torch.uint8, device=device),
    )


def empty_tiles(E: int, N: int, C: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return (
        torch.empty(E, N, C, dtype=E4M3, device=device),
        torch.empty(E, N // BLOCK, C // BLOCK, dtype=torch.uint8, device=device),
    )


def empty_panels(
    R: int, widths: Sequence[int], routing: Routing, device: torch.device
) -> list[Panels]:
    """Hopper's, one for each width. They share their list of tokens."""
    panels, runs = R // PANEL + routing.experts, R // RUN + routing.experts
    tokens = None if routing.slot_R is None else routing.slot_R.new_empty(panels, PANEL)
    return [
        Panels(
            torch.empty(panels, C, PANEL, dtype=E4M3, device=device),
            torch.empty(runs, C // BLOCK, dtype=torch.uint8, device=device),
            tokens,
        )
        for C in widths
    ]
