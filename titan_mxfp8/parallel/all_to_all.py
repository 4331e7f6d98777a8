"""Rows on the wire: their layout, their exchange, and the two public all-to-alls.

T tokens, K rows per token at most, S rows on the wire, D model width, W bytes per row.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from ..backends import select
from ..backends.interface import BLOCK, MX
from ..ops.cast import to_mx_tensor
from ..ops.checks import check_counts, check_tensor, check_width

ALIGNMENT = 16  # the kernels read rows of values in vectors of this many bytes


class Wire(NamedTuple):
    """One row's bytes: values, scales, padding, then `extras` int32 that belong to the token."""

    width: int
    mxfp8: bool = True
    extras: int = 0

    @property
    def row_bytes(self) -> int:
        size = self.width + self.width // BLOCK if self.mxfp8 else 2 * self.width
        return -(-(size + 4 * self.extras) // ALIGNMENT) * ALIGNMENT

    def empty(self, rows: int, device: torch.device) -> Tensor:
        return torch.empty((rows, self.row_bytes), dtype=torch.uint8, device=device)

    def tokens_of(self, bytes_SW: Tensor) -> Tensor | MX:
        D = self.width
        if self.mxfp8:
            return MX(bytes_SW[:, :D].view(torch.float8_e4m3fn), bytes_SW[:, D : D + D // BLOCK])
        return bytes_SW[:, : 2 * D].view(torch.bfloat16)

    def extras_of(self, bytes_SW: Tensor) -> Tensor:
        return bytes_SW[:, self.row_bytes - 4 * self.extras :].view(torch.int32)


class Exchange(NamedTuple):
    """How many rows this rank receives from each rank of `group`, and sends to each."""

    receives: list[int]
    sends: list[int]
    group: ProcessGroup

    def reverse(self) -> "Exchange":
        return Exchange(self.sends, self.receives, self.group)

    def start(self, rows: Tensor) -> Tensor:
        """The received rows, not to be read before `wait`."""
        # The functional op is the one that TorchTitan's op-level checkpointing saves.
        return torch.ops._c10d_functional.all_to_all_single(
            rows.contiguous(), self.receives, self.sends, self.group.group_name
        )


def wait(rows: Tensor) -> Tensor:
    """Order the current stream after the exchange that fills `rows`."""
    return torch.ops._c10d_functional.wait_tensor(rows)


def arrived(x: Tensor) -> Tensor:
    """What a kernel may read. A functional collective returns a wrapper with no memory."""
    return x.trigger_wait() if isinstance(x, AsyncCollectiveTensor) else x


def _exchange_in_mxfp8(x_TD: Tensor, exchange: Exchange) -> MX:
    (T, D), device = x_TD.shape, x_TD.device
    wire = Wire(D)
    bytes_TW = wire.empty(T, device)
    select(device).quantize_into(arrived(x_TD), None, MX(*wire.tokens_of(bytes_TW)))
    return MX(*wire.tokens_of(wait(exchange.start(bytes_TW))))


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TD: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange = exchange
        values, scales = _exchange_in_mxfp8(x_TD, exchange)
        # torchao takes an MXTensor that is not contiguous for a transposed one.
        return to_mx_tensor(MX(values.contiguous(), scales.contiguous()), x_TD.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_SD: Tensor) -> tuple[Tensor, None]:
        return wait(ctx.exchange.reverse().start(grad_SD)), None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_SD: Tensor, exchange: Exchange) -> Tensor:
        ctx.exchange = exchange
        return wait(exchange.start(x_SD))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_TD: Tensor) -> tuple[Tensor, None]:
        # Widening loses nothing, and few ops could take an MXTensor as their gradient.
        grad_SD = _exchange_in_mxfp8(grad_TD, ctx.exchange.reverse())
        return select(grad_TD.device).dequantize(grad_SD, grad_TD.dtype), None


def check_group(group: ProcessGroup) -> None:
    if not isinstance(group, ProcessGroup):
        raise TypeError(
            "group must be a ProcessGroup that holds this rank, such as mesh.get_group(), "
            f"but it is {group!r}"
        )


def _checked_exchange(
    x: Tensor, output_splits: Sequence[int], input_splits: Sequence[int], group: ProcessGroup
) -> Exchange:
    check_tensor("x", x, "TD")
    check_width("the last axis of x", x.shape[1])
    check_counts(1, len(x))
    check_group(group)
    receives, sends = ([int(n) for n in splits] for splits in (output_splits, input_splits))
    for name, splits in (("output_splits", receives), ("input_splits", sends)):
        if len(splits) != group.size() or min(splits) < 0:
            raise ValueError(
                f"{name} must hold a row count for each of the group's {group.size()} ranks, "
                f"but it is {splits}"
            )
    if sum(sends) != len(x):
        raise ValueError(f"input_splits must add up to the {len(x)} rows of x, but it is {sends}")
    return Exchange(receives, sends, group)


@torch.compiler.disable
def a2a_dispatch_mxfp8_fwd_hp_bwd(
    x: Tensor, output_splits: Sequence[int], input_splits: Sequence[int], group: ProcessGroup
) -> Tensor:
    """An all-to-all of the rows of `x` in MXFP8. Their gradients come back in `x`'s dtype.

    This rank sends `input_splits[r]` rows to rank r and receives `output_splits[r]` from it.
    Returns torchao's `MXTensor`, which `grouped_mm` takes as it is.
    """
    return _Dispatch.apply(x, _checked_exchange(x, output_splits, input_splits, group))


@torch.compiler.disable
def a2a_combine_hp_fwd_mxfp8_bwd(
    x: Tensor, output_splits: Sequence[int], input_splits: Sequence[int], group: ProcessGroup
) -> Tensor:
    """An all-to-all of the rows of `x` as they are. Their gradients come back in MXFP8.

    This rank sends `input_splits[r]` rows to rank r and receives `output_splits[r]` from it.
    """
    return _Combine.apply(x, _checked_exchange(x, output_splits, input_splits, group))
