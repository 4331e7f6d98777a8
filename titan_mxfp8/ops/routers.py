"""The stages of a router after its GEMM. T tokens, E experts, K experts per token."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.interface import Backend
from .library import operator
from .triton_kernels import kernels


class Scored(NamedTuple):
    scores_TK: Tensor
    ids_TK: Tensor


@operator
def softmax_top_k(backend: Backend, logits_TE: Tensor, K: int, normalizes: bool) -> Scored:
    scores_TK = logits_TE.new_empty(logits_TE.shape[0], K)
    result = Scored(scores_TK, torch.empty_like(scores_TK, dtype=torch.int64))
    kernels("top_k", backend).softmax_top_k(logits_TE, normalizes, *result)
    return result


@operator
def softmax_top_k_grad(
    backend: Backend, logits_TE: Tensor, grad_TK: Tensor, ids_TK: Tensor, normalizes: bool
) -> Tensor:
    out_TE = logits_TE.new_empty(logits_TE.shape)
    kernels("top_k", backend).softmax_top_k_grad(logits_TE, normalizes, grad_TK, ids_TK, out_TE)
    return out_TE
