"""TorchTitan's router, with the choice of experts and their count in one kernel.

The scores are stock's, in high precision. T tokens, E experts, K experts per token.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchtitan.models.moe.moe import TokenChoiceTopKRouter

from titan_mxfp8.backends import top_k as in_triton
from titan_mxfp8.backends import top_k_reference

# Registered by hand: `custom_op` would add more host time than the kernel takes.
torch.library.define("titan_mxfp8::top_k", "(Tensor scores, int k) -> (Tensor, Tensor)")
top_k = torch.ops.titan_mxfp8.top_k.default


def _empty_outputs(scores_TE: Tensor, k: int) -> tuple[Tensor, Tensor]:
    T, E = scores_TE.shape
    return scores_TE.new_empty((T, k), dtype=torch.int64), scores_TE.new_zeros(E, dtype=torch.int32)


def _top_k(kernels: Any, scores_TE: Tensor, k: int) -> tuple[Tensor, Tensor]:
    ids_TK, counts_E = _empty_outputs(scores_TE, k)
    kernels.top_k(scores_TE, ids_TK, counts_E)
    return ids_TK, counts_E


torch.library.register_fake("titan_mxfp8::top_k", _empty_outputs)
torch.library.impl("titan_mxfp8::top_k", "default", partial(_top_k, top_k_reference))
torch.library.impl("titan_mxfp8::top_k", "cuda", partial(_top_k, in_triton))


class Router(TokenChoiceTopKRouter):
    def forward(self, x_TD: Tensor, bias_E: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        if self._debug_force_load_balance or self.score_func not in ("sigmoid", "softmax"):
            return super().forward(x_TD, bias_E)
        logits_TE = self.gate(x_TD).float()
        scores_TE = logits_TE.sigmoid() if self.score_func == "sigmoid" else logits_TE.softmax(1)

        # The bias and the groups steer the choice, and leave the scores alone.
        ranks_TE = scores_TE.detach() if bias_E is None else scores_TE.detach() + bias_E
        if self.num_expert_groups is not None:
            ranks_TE = self._get_node_limited_routing_scores(ranks_TE)
        ids_TK, counts_E = top_k(ranks_TE, self.top_k)

        scores_TK = scores_TE.gather(1, ids_TK)
        if self.route_norm:
            scores_TK = scores_TK / (scores_TK.sum(1, keepdim=True) + 1e-20)
        return (
            scores_TK if self.route_scale == 1 else scores_TK * self.route_scale,
            ids_TK,
            counts_E,
        )
