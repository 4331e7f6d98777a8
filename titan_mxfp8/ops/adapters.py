"""The stages that adapters add to the expert layer.

R routed rows, E experts, N and C the outputs and inputs of a projection, r an adapter's rank.
"""

import torch
from torch import Tensor

from ..backends.interface import Backend
from ..formats import Routing, TiedRows
from .library import operator
from .triton_kernels import kernels


@operator
def low_rank(
    backend: Backend,
    a_RC: Tensor | TiedRows,
    w_ENC: Tensor,
    scale: float,
    base_RN: Tensor | None,
    routing: Routing,
) -> Tensor:
    """Through one factor, in bf16. If the routing has slots, it goes from tokens to rows."""
    values = a_RC if isinstance(a_RC, Tensor) else a_RC.values
    R = (values if routing.slot_R is None else routing.slot_R).shape[0]
    out_RN = values.new_empty(R, w_ENC.shape[1], dtype=torch.bfloat16)
    kernels("low_rank", backend).matmul(a_RC, w_ENC, scale, base_RN, routing, out_RN)
    return out_RN


@operator
def factor_grad(
    backend: Backend, a_RC: Tensor | TiedRows, inner_Rr: Tensor, routing: Routing, like_ECr: Tensor
) -> Tensor:
    """Each expert's `a.mT @ inner`, laid out as the factor is."""
    out_ECr = torch.empty_like(like_ECr)
    kernels("low_rank", backend).factor_grad(a_RC, inner_Rr, routing, out_ECr)
    return out_ECr


@operator
def sum_rows(backend: Backend, rows_RN: Tensor, routing: Routing, dtype: torch.dtype) -> Tensor:
    return backend.combine(rows_RN, routing, dtype)
