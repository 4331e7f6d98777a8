"""What a backend provides. formats.py has the types and most of the shape suffixes.

D is the model width. A slot is one of the T * K choices, in row-major order.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..formats import (
    BiasGrads,
    Choices,
    Gating,
    HiddenGrads,
    Outboxes,
    OutputBias,
    Panels,
    Placement,
    Routing,
    Rows,
    TiedRows,
    TiedTiles,
    Tiles,
)


class Backend(Protocol):
    """Casts, grouped GEMMs and the fused steps between them. None is differentiable.

    Tensors are bf16 or fp32 with any strides, and widths are multiples of 32. Any row count
    works, zero too. The callers have checked their arguments.
    """

    # Casts

    def quantize(self, x: Tensor) -> Rows:
        """Along the last axis, for any rank."""

    def rows(self, x_RC: Tensor | Rows) -> TiedRows:
        """Each row has one scale, if the backend ties."""

    def quantize_into(
        self, x_TD: Tensor | TiedRows, row_TK: Tensor | None, out_RD: Rows | TiedRows
    ) -> None:
        """`quantize` or `rows`, with each token written to its rows. `out_RD` may be strided.

        Tokens that are tied already keep their bytes.
        """

    def dequantize(self, x_RC: Rows | TiedRows, dtype: torch.dtype) -> Tensor:
        """The values that rows stand for."""

    def quantize_weight(self, w_ENC: Tensor) -> Tiles:
        """Rounds to bf16 first."""

    def cast_shards(
        self, shards: Sequence[tuple[Tensor, Placement]], scales: Tensor, values: Tensor
    ) -> None:
        """`quantize_weight` for parts of weights. They are contiguous, not empty, and of one dtype.

        It raises `scales` to what the parts need, and writes their `values`. Both are flat uint8.
        A part that cuts tiles is right once `scales` came as the maximum over all parts.
        """

    def weight(
        self, parts_ENC: Sequence[Tensor | Tiles], *, plain: bool = True, transposed: bool = False
    ) -> list[TiedTiles]:
        """[E, N, C] if `plain`, then [E, C, N] if `transposed`.

        Two parts are joined along N, 32 rows from each in turn.
        """

    def blocked(self, scales: Tensor, offs: Tensor | None, along_k: bool) -> Tensor:
        """`titan_mxfp8.blocked_scales`, on uint8."""

    # Routing

    def route(self, ids_TK: Tensor, num_experts: int, num_rows: int | None = None) -> Routing:
        """A stable sort of the slots by expert. An id out of range is an error.

        With `num_rows`, an id of -1 drops its slot, and at most `num_rows` slots may remain.
        """

    def check_offsets(self, offs_E: Tensor, num_rows: int) -> None:
        """Group ends that go down, or past `num_rows`, are an error."""

    def destinations(self, ids_TK: Tensor, experts_per_rank: int, counts: Tensor) -> Tensor:
        """Each slot's rank as int32, or -1 if an earlier slot takes its token there.

        `counts` has an int32 row for each rank. Its first two columns gain the tokens and the
        slots that go there. An id out of range is an error.
        """

    def write_choices(
        self, scores_TK: Tensor, ids_TK: Tensor, row_TK: Tensor, experts_per_rank: int, out: Tensor
    ) -> Tensor:
        """Gives each of a token's rows in `out` its K fp32 scores, then its K ids, as int32.

        Those count from the first expert of the row's rank, and are -1 for another rank's. Returns
        the row that carries each slot, as int64. `row_TK` routes `destinations`. An id of -1 stays
        so, and its carrier is undefined.
        """

    # Peer memory. An outbox has room for a multiple of 32 tokens, and each of those of each rank
    # has a place among the V visitors, in that order.

    def fetch_rows(
        self, outboxes: Outboxes, out_VW: Tensor, present: Tensor, choices: Choices | None = None
    ) -> None:
        """Copies each visitor's row of W bytes, if it has a bit in the int32 words of `present`.

        With `choices`, it first fills those and `present`. For that, each token's K scores and then
        its K global ids lie behind an outbox's rows, as int32.
        """

    def fetch_sums(
        self,
        outboxes: Outboxes,
        shape_VD: tuple[int, int],
        rank_TK: Tensor,
        out_TN: Tensor | None,
        score_grads_TK: Tensor | None,
        first_column: int = 0,
    ) -> None:
        """`combine` over the ranks that `destinations` gave.

        An outbox holds bf16 [V, D], and then fp32 [V, K] for `score_grads_TK`. `out_TN` is N
        columns of a contiguous [T, D], from `first_column` on.
        """

    # Products, and what lies between them

    def matmul(
        self,
        a_RC: TiedRows,
        w_ENC: TiedTiles,
        routing: Routing,
        dtype: torch.dtype,
        *,
        gather: bool = False,
        scatter: bool = False,
    ) -> Tensor:
        """Each expert's rows times its w.mT. Rows past the last offset give zeros, unless spare.

        With `gather`, `a_RC` holds tokens, not rows. With `scatter` the result does, and each
        token must have exactly one row. The two do not go together.
        """

    def panels(self, b_RC: TiedRows, a_TN: TiedRows, routing: Routing) -> Panels:
        """The result of `rows`, for its `weight_grad` with `a_TN`."""

    def weight_grad(
        self,
        a_TN: TiedRows,
        b_RC: Panels,
        routing: Routing,
        outs: Sequence[Tensor],
        *,
        flip: bool = False,
        accumulate: bool = False,
    ) -> None:
        """Each expert's a.mT @ b, with both in blocks along its rows. `a_TN` holds tokens.

        `outs` is one [E, N, C], or with `flip` the transpose in one or two parts, as in `weight`.
        Parts have equal strides and contiguous matrices. Only fp32 can `accumulate`.
        """

    def activate(self, pre_RP: Tensor, routing: Routing, gating: Gating) -> TiedRows:
        """The scored hidden rows. `pre_RP` is contiguous bf16."""

    def activate_backward(
        self,
        grad_RH: Tensor,
        pre_RP: Tensor,
        routing: Routing,
        gating: Gating,
        partners_TD: tuple[TiedRows, TiedRows] | None,
    ) -> HiddenGrads:
        """The gradients of `activate`, cast in the same way. `grad_RH` is contiguous bf16.

        `partners_TD` is the `a` that each of the panels will meet: the layer's input and its
        output's gradient. Without them there are no panels.
        """

    def combine(
        self,
        rows_RD: Tensor,
        routing: Routing,
        dtype: torch.dtype,
        bias: OutputBias | None = None,
        into_TD: Tensor | None = None,
    ) -> Tensor:
        """Sum each token's contiguous bf16 rows in fp32, in slot order, and then its biases.

        In `into_TD`, whose rows may be strided, a token with no rows may be left as it is.
        """

    def output_bias_grads(
        self, grad_TD: Tensor | TiedRows, routing: Routing, bias: OutputBias
    ) -> BiasGrads:
        """From the gradient of `combine`."""
