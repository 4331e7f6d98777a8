"""The GEMMs of an adapter in plain PyTorch: bf16 operands, summed in fp32.

R routed rows, E experts, N and C the outputs and inputs of a factor, r the adapter's rank. If the
routing has slots, `a_RC` holds tokens. Each stack of matrices is contiguous, or its transpose is.
"""

from collections.abc import Iterator

from torch import Tensor

from ..formats import Routing, TiedRows
from .reference import dequantize, expert_rows, product


def _each_expert(a_RC: Tensor | TiedRows, routing: Routing) -> Iterator[tuple[slice, Tensor]]:
    a_RC = dequantize(a_RC) if isinstance(a_RC, tuple) else a_RC
    slot_R = routing.slot_R
    assert routing.offs_E is not None
    for group in expert_rows(routing, a_RC):
        yield group, a_RC[group if slot_R is None else slot_R[group] // routing.top_k]


def _product(a: Tensor, b: Tensor) -> Tensor:
    return product(a.bfloat16().float(), b.bfloat16().float())


def matmul(
    a_RC: Tensor | TiedRows,
    w_ENC: Tensor,
    scale: float,
    base_RN: Tensor | None,
    routing: Routing,
    out_RN: Tensor,
) -> None:
    """Each expert's `base + scale * a @ w.mT`. Rows past the last offset are not written."""
    for (group, rows), w_NC in zip(_each_expert(a_RC, routing), w_ENC, strict=True):
        out_RN[group] = scale * _product(rows, w_NC.mT) + (0 if base_RN is None else base_RN[group])


def factor_grad(
    a_RC: Tensor | TiedRows, inner_Rr: Tensor, routing: Routing, out_ECr: Tensor
) -> None:
    """Each expert's `a.mT @ inner`."""
    for expert, (group, rows) in enumerate(_each_expert(a_RC, routing)):
        out_ECr[expert] = _product(rows.mT, inner_Rr[group])
