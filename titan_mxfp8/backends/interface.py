"""What a backend provides, and the types that it trades in.

T tokens, K experts per token, R routed rows, E experts, D model width, H hidden width,
N and C the rows and columns of a weight. A slot is one of the T * K choices, in row-major order.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

BLOCK = 32
MAX_EXPERTS = 8192


class MX(NamedTuple):
    """MXFP8: e4m3 values and e8m0 scales, the latter as uint8.

    Rows are [R, C] with scales [R, C/32]. Weights are [E, N, C] with scales [E, N/32, C/32].
    The last axis is contiguous, and each row of values starts on a 16-byte boundary.
    """

    values: Tensor
    scales: Tensor

    @classmethod
    def empty(cls, shape: Sequence[int], device: torch.device, *, tiles: bool = False) -> "MX":
        *batch, rows, columns = shape
        scale_rows = rows // BLOCK if tiles else rows
        return cls(
            torch.empty(*shape, dtype=torch.float8_e4m3fn, device=device),
            torch.empty(*batch, scale_rows, columns // BLOCK, dtype=torch.uint8, device=device),
        )


class Routing(NamedTuple):
    """Which rows belong to which expert. Rows are sorted by expert, with no padding."""

    offs_E: Tensor  # int32: where each expert's rows end
    slot_R: Tensor | None = None  # int32; None when the tokens are the rows already
    row_TK: Tensor | None = None  # int32: the inverse of slot_R, -1 for a dropped slot

    @property
    def top_k(self) -> int:
        return 1 if self.row_TK is None else self.row_TK.shape[1]


class Gating(NamedTuple):
    """What stands between the two GEMMs of an expert."""

    scores_TK: Tensor | None = None  # fp32, contiguous
    score_before: bool = False  # the score scales the expert's input, not its output
    # gpt-oss: gate and up alternate column by column, are clamped here, and may have a bias.
    limit: float | None = None
    bias_E2H: Tensor | None = None  # fp32, contiguous


class SwigluGrads(NamedTuple):
    pre_R2H: MX  # the gradient of the pre-activation
    # That gradient and the forward result, each only as the `b` of its `weight_grad`.
    factors: tuple[MX, MX] | None
    scores_TK: Tensor | None
    bias_E2H: Tensor | None


class Backend(Protocol):
    """Casts, grouped GEMMs and the fused steps between them. None is differentiable.

    Tensors are bf16 or fp32 with any strides, and widths are multiples of 32. Any row count
    works, zero too. The callers have checked their arguments.
    """

    def quantize(self, x: Tensor) -> MX:
        """Exact 1x32 blocks along the last axis, for any rank."""

    def quantize_into(self, x_TD: Tensor, row_TK: Tensor | None, out_RD: MX) -> None:
        """`quantize`, with each token written to its rows, if given. `out_RD` may be strided."""

    def dequantize(self, x_RC: MX, dtype: torch.dtype) -> Tensor:
        """The values that rows stand for."""

    def quantize_weight(self, w_ENC: Tensor) -> MX:
        """Round to bf16, then exact 32x32 tiles."""

    def route(self, ids_TK: Tensor, num_experts: int, num_rows: int | None = None) -> Routing:
        """A stable sort of the slots by expert. An id out of range is an error.

        With `num_rows`, an id of -1 drops its slot, and at most `num_rows` slots may remain.
        """

    def check_offsets(self, offs_E: Tensor, num_rows: int) -> None:
        """Group ends that go down, or past `num_rows`, are an error."""

    def rows(self, x_RC: Tensor | MX) -> MX:
        """A contiguous operand for the GEMMs. Scales may be tied within a row."""

    def weight(
        self, parts_ENC: Sequence[Tensor | MX], *, plain: bool = True, transposed: bool = False
    ) -> list[MX]:
        """Right operands of `matmul`, from weights or from their `quantize_weight`.

        Returns [E, N, C] if `plain`, then [E, C, N] if `transposed`. Two parts are joined along
        N, 32 rows from each in turn. Scales may be tied along the last axis.
        """

    def matmul(
        self,
        a_RC: MX,
        w_ENC: MX,
        routing: Routing,
        dtype: torch.dtype,
        *,
        gather: bool = False,
        scatter: bool = False,
    ) -> Tensor:
        """Each expert's rows times its w.mT. Rows past the last offset give zeros.

        With `gather`, `a_RC` holds tokens, not rows. With `scatter` the result does, and each
        token must have exactly one row. The two do not go together.
        """

    def weight_grad(
        self,
        a_TN: MX,
        b_RC: MX,
        routing: Routing,
        outs: Sequence[Tensor],
        *,
        flip: bool = False,
        accumulate: bool = False,
    ) -> None:
        """Each expert's a.mT @ b, with both in blocks along its rows. `a_TN` holds tokens.

        Both come from `rows`, or `b_RC` from `swiglu_backward`. `outs` is one [E, N, C], or with
        `flip` the transpose in one or two parts, as in `weight`. Parts have equal strides and
        contiguous matrices. Only fp32 can `accumulate`.
        """

    def swiglu(self, pre_R2H: Tensor, routing: Routing, gating: Gating) -> MX:
        """The scored hidden rows, as an operand of `matmul`. `pre_R2H` is contiguous bf16."""

    def swiglu_backward(
        self,
        grad_RH: Tensor,
        pre_R2H: Tensor,
        routing: Routing,
        gating: Gating,
        partners_TD: tuple[MX, MX] | None,
    ) -> SwigluGrads:
        """The gradients of `swiglu`, cast in the same way. `grad_RH` is contiguous bf16.

        `partners_TD` is the `a` that each factor will meet: the layer's input and its output's
        gradient. Without them there are no factors.
        """

    def combine(self, rows_RD: Tensor, row_TK: Tensor, dtype: torch.dtype) -> Tensor:
        """Sum each token's contiguous bf16 rows in fp32, in slot order."""
