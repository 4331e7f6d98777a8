"""gpt-oss's bias on each expert's output. It is linear, so it is added once to a token's sum.

T tokens, K experts per token, E experts, D model width. An id of -1 matches no expert.
"""

import torch
from torch import Tensor

from ..backends.interface import MX
from ..backends.reference import dequantize


def _chosen(ids_TK: Tensor, experts: int) -> Tensor:
    return (ids_TK[..., None] == torch.arange(experts, device=ids_TK.device)).float()


def _shares(chosen_TKE: Tensor, scores_TK: Tensor, score_before: bool) -> Tensor:
    """How much of each expert's bias each token gets, as [T, E]."""
    return (chosen_TKE if score_before else chosen_TKE * scores_TK[..., None]).sum(1)


def forward(
    out_TD: Tensor, bias_ED: Tensor, scores_TK: Tensor, ids_TK: Tensor, score_before: bool
) -> Tensor:
    shares_TE = _shares(_chosen(ids_TK, len(bias_ED)), scores_TK, score_before)
    with torch.autocast(out_TD.device.type, enabled=False):
        sum_TD = torch.addmm(out_TD.float(), shares_TE, bias_ED.float())
    # Dynamo loses the gradient of an autograd function that ends in a cast that does nothing.
    return sum_TD.to(out_TD.dtype, copy=True)


def backward(
    grad_TD: Tensor | MX, bias_ED: Tensor, scores_TK: Tensor, ids_TK: Tensor, score_before: bool
) -> tuple[Tensor, Tensor]:
    """The bias's gradient, and its term of the scores' gradient."""
    grad_TD = dequantize(grad_TD) if isinstance(grad_TD, MX) else grad_TD.float()
    chosen_TKE = _chosen(ids_TK, len(bias_ED))
    with torch.autocast(grad_TD.device.type, enabled=False):
        grad_ED = _shares(chosen_TKE, scores_TK, score_before).mT @ grad_TD
        if score_before:
            return grad_ED, torch.zeros_like(scores_TK)
        return grad_ED, (chosen_TKE * (grad_TD @ bias_ED.float().mT)[:, None]).sum(2)
