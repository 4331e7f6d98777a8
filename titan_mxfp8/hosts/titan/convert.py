"""`convert`: turn the modules of a TorchTitan model into their MXFP8 forms."""

from typing import Any

from torch import nn
from torchtitan.models.gpt_oss.model.moe import GptOssGroupedExperts, GptOssMoE
from torchtitan.models.llama3.model import model as llama3
from torchtitan.models.llama4.model import model as llama4
from torchtitan.models.moe.moe import FeedForward, GroupedExperts, MoE, TokenChoiceTopKRouter
from torchtitan.models.qwen3.model import model as qwen3

from titan_mxfp8.hosts.titan.moe import (
    MXFP8FeedForward,
    MXFP8GptOssExperts,
    MXFP8GroupedExperts,
    MXFP8MoE,
)
from titan_mxfp8.hosts.titan.router import Router
from titan_mxfp8.layer.checks import check_counts, check_top_k
from titan_mxfp8.layer.options import Options
from titan_mxfp8.nn import conversion
from titan_mxfp8.nn.options import MXFP8
from titan_mxfp8.nn.sharding import check_size
from titan_mxfp8.weights.reduce_scatter import reduce_directly

# Exact types: a subclass may compute something else.
_MOES = (MoE, GptOssMoE)
_EXPERTS = {GroupedExperts: MXFP8GroupedExperts, GptOssGroupedExperts: MXFP8GptOssExperts}
_FFNS = (FeedForward, llama3.FeedForward, llama4.FeedForward, qwen3.FeedForward)


def convert(model: nn.Module, **options: Any) -> nn.Module:
    """Convert a module tree in place, before any parallelism, and return it.

    The options are those of the `[mxfp8]` section. Parameters and state-dict keys stay as they are.
    """
    Conversion(model, MXFP8(**options)).apply()
    return model


class Conversion(conversion.Conversion):
    high_precision = ("router", "output", "lm_head")
    read_one_input = ("wq", "wq_a", "wk", "wv", "wkv_a")
    inputs_sharded, not_sharded = ("wo", "w2"), ("wq_a", "wkv_a")

    def is_moe(self, module: nn.Module) -> bool:
        return isinstance(module, MoE)

    def is_converted(self, moe: nn.Module) -> bool:
        return isinstance(moe, MXFP8MoE)

    def experts_name(self, name: str) -> str:
        return f"{name}.experts".lstrip(".")

    def check_moe(self, name: str) -> None:
        moe, fqn = self.modules[name], self.experts_name(name)
        patched = any("forward" in vars(module) for module in (moe, moe.experts))
        if type(moe) not in _MOES or type(moe.experts) not in _EXPERTS or patched:
            raise ValueError(
                f"{fqn}: MXFP8 converts TorchTitan's own MoE layers, but this is a "
                f"{type(moe).__name__} of {type(moe.experts).__name__}"
                f"{' with a forward of its own' * patched}. Use the standard layer, "
                f'or add "{fqn}" to mxfp8.exclude.'
            )
        top_k, experts = moe.router.top_k, moe.router.num_experts
        if top_k > experts:
            raise ValueError(
                f"{fqn}: top_k is {top_k}, but must be at most the number of experts, {experts}."
            )
        check_counts(experts, 0)
        check_top_k(top_k)
        _, width, hidden = getattr(moe.experts, _EXPERTS[type(moe.experts)].matrices[-1]).shape
        check_size(fqn, "a model width", width)
        check_size(fqn, "a hidden size", hidden, self.experts_tp)

    def convert_moe(self, name: str, options: Options) -> None:
        moe = self.modules[name]
        experts = moe.experts
        moe.__class__, experts.__class__ = MXFP8MoE, _EXPERTS[type(experts)]
        if type(moe.router) is TokenChoiceTopKRouter:
            moe.router.__class__ = Router
        experts.options = options._replace(
            score_before_experts=moe.score_before_experts, activation=experts.activation()
        )
        self.gather(experts, experts.matrices, self.experts_name(name))
        reduce_directly(experts)

    def fuse(self, parent: Any, options: Options) -> None:
        if type(parent) in _FFNS:
            parent.__class__, parent.options = MXFP8FeedForward, options
