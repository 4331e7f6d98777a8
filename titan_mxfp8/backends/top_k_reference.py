"""A router's choice of experts in plain PyTorch. Each function fills its last tensors.

T tokens, E experts, K experts per token.
"""

import torch
from torch import Tensor


def _best(scores_TE: Tensor, K: int) -> Tensor:
    return scores_TE.argsort(dim=1, descending=True, stable=True)[:, :K]


def top_k(scores_TE: Tensor, ids_TK: Tensor, counts_E: Tensor) -> None:
    """Each token's best experts, the lower one of a tie first. Adds to each expert's count."""
    ids_TK.copy_(_best(scores_TE, ids_TK.shape[1]))
    counts_E += ids_TK.flatten().bincount(minlength=len(counts_E))


def softmax_top_k(logits_TE: Tensor, normalizes: bool, scores_TK: Tensor, ids_TK: Tensor) -> None:
    """The best of a softmax in fp32. If it `normalizes`, a token's scores add up to 1."""
    shares_TE = logits_TE.float().softmax(1)
    shares_TK = shares_TE.gather(1, ids_TK.copy_(_best(shares_TE, ids_TK.shape[1])))
    scores_TK.copy_(shares_TK / shares_TK.sum(1, keepdim=True) if normalizes else shares_TK)


def softmax_top_k_grad(
    logits_TE: Tensor, normalizes: bool, grad_TK: Tensor, ids_TK: Tensor, out_TE: Tensor
) -> None:
    """That of the logits. Normalized scores are a softmax of the chosen logits alone."""
    logits_TE = logits_TE.float()
    grad_TE = torch.zeros_like(logits_TE).scatter_(1, ids_TK, grad_TK.float())
    if normalizes:
        chosen_TK = logits_TE.gather(1, ids_TK)
        logits_TE = torch.full_like(logits_TE, -torch.inf).scatter_(1, ids_TK, chosen_TK)
    shares_TE = logits_TE.softmax(1)
    out_TE.copy_(shares_TE * (grad_TE - (shares_TE * grad_TE).sum(1, keepdim=True)))
