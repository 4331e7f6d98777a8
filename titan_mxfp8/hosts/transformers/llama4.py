"""Llama 4's MoE layer, which otherwise runs every token through every expert.

T tokens, K experts per token, E experts, D model width.
"""

from typing import Any

from torch import Tensor
from transformers.models.llama4.modeling_llama4 import Llama4TextExperts, Llama4TextMoe

from ...layer.experts import Weights
from .experts import options_of, run


class MXFP8Llama4Experts(Llama4TextExperts):
    def forward(self, x_TD: Tensor, ids_TK: Tensor, scores_TK: Tensor) -> Tensor:  # type: ignore[override]
        weights = Weights(self.gate_up_proj, None, self.down_proj, flipped=True)
        options = options_of(self)._replace(score_before_experts=True)
        # The fused layer would need a transposed copy of gate and up.
        return run(x_TD, scores_TK, ids_TK, self, weights, options, self._activate)

    def _activate(self, pre: Tensor) -> Tensor:
        gate, up = pre.chunk(2, dim=-1)
        return self.act_fn(gate) * up


class MXFP8Llama4Moe(Llama4TextMoe):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x_TD = hidden_states.reshape(-1, self.hidden_dim)
        scores_TE, logits_TE = self.router(x_TD)
        ids_TK = logits_TE.topk(self.top_k).indices
        routed_TD = self.experts(x_TD, ids_TK, scores_TE.gather(1, ids_TK))
        return self.shared_expert(x_TD) + routed_TD, logits_TE


def experts_of(moe: Llama4TextMoe) -> list[Any]:
    """Inside any wrappers that PEFT has put around them. `modules_to_save` adds copies."""
    return [m for m in moe.experts.modules() if isinstance(m, Llama4TextExperts)]


def check(name: str, moe: Llama4TextMoe) -> None:
    modules = [moe, *experts_of(moe)]
    is_stock = {*map(type, modules)} == {Llama4TextMoe, Llama4TextExperts}
    if not is_stock or any("forward" in vars(module) for module in modules):
        raise ValueError(
            f"{name}: MXFP8 replaces the forward pass of Llama 4's own MoE layer, but this one has "
            'another, as a device_map gives it. Load the model with experts_implementation="mxfp8".'
        )


def switch(moe: Llama4TextMoe, on: bool) -> None:
    for experts in experts_of(moe):
        experts.__class__ = MXFP8Llama4Experts if on else Llama4TextExperts
    moe.__class__ = MXFP8Llama4Moe if on else Llama4TextMoe
