"""TorchTitan's MoE layer and its experts, computed in MXFP8.

`convert` turns the stock modules into these in place, so they have no constructors.
T tokens, K experts per token, D model width.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard
from torchtitan.models.gpt_oss.model.moe import GptOssGroupedExperts
from torchtitan.models.moe.moe import FeedForward, GroupedExperts, MoE, TokenReorderer

from titan_mxfp8.compat import hooks_of, uncompiled
from titan_mxfp8.formats import Activation
from titan_mxfp8.hosts.titan.router import Router
from titan_mxfp8.layer.experts import Weights, apply_experts
from titan_mxfp8.layer.linear import result_dtype
from titan_mxfp8.layer.options import Options
from titan_mxfp8.nn.ffn import FusedFeedForward
from titan_mxfp8.nn.sharding import (
    is_bare,
    is_plan_hook,
    local,
    matrix,
    one_share,
    own_rows,
    sum_grad,
)


class MXFP8FeedForward(FusedFeedForward, FeedForward):
    projections = ("w1", "w3", "w2")


class SharedExperts:
    """One call of them, in two halves that each run while tokens travel."""

    def __init__(self, module: nn.Module, x_TD: Tensor) -> None:
        self.module, self.x_TD = module, x_TD

    def start(self) -> None:
        x_TD = self.x_TD.view_as(self.x_TD)  # so that their gradients are summed first
        ffn = uncompiled(self.module)  # a fused FFN leaves a compiler nothing to do
        if type(ffn) is MXFP8FeedForward and not any(hooks_of(ffn)) and ffn.is_fused():
            self._rest = ffn.start(x_TD)
        else:
            out_TD = self.module(x_TD)
            self._rest = lambda: out_TD

    def finish(self) -> None:
        self.out_TD = self._rest()
        del self._rest


class Choices:
    """The router's result. Not a tuple: FSDP would find the scores in one and round them."""

    def __init__(self, scores_TK: Tensor, ids_TK: Tensor, shared: SharedExperts | None) -> None:
        self.scores_TK, self.ids_TK = scores_TK, ids_TK
        self.meanwhile = () if shared is None else (shared.start, shared.finish)


class Experts(nn.Module):
    """Takes tokens in their own order, and does the dispatch and the combine as well."""

    matrices: tuple[str, ...]  # the names of the weights that are cast; down is the last
    options: Options
    ep_mesh: DeviceMesh | None = None  # the ranks that each hold some of the experts
    tp_mesh: DeviceMesh | None = None  # the ranks that each hold a part of the hidden width

    def weights(self) -> Weights:
        raise NotImplementedError

    def activation(self) -> Activation:
        return Activation()

    def forward(self, x_TD: Tensor, choices: Choices) -> Tensor:
        """Under tensor parallelism, the result is this rank's term of a sum."""
        scores_TK = choices.scores_TK
        if self.tp_mesh is not None:
            x_TD, scores_TK = sum_grad(x_TD, self.tp_mesh), sum_grad(scores_TK, self.tp_mesh)
        group = None if self.ep_mesh is None else self.ep_mesh.get_group()
        layer = self.weights(), self.options.of(self), group
        return apply_experts(x_TD, scores_TK, choices.ids_TK, *layer, *choices.meanwhile)

    # TorchTitan's plans shard the weights, and then hook a bf16 dispatch and combine around
    # `forward`. We keep the sharding and decline the hooks. One that slipped through would raise
    # at its first call, since it expects other arguments.

    def register_forward_pre_hook(self, hook: Callable, **kwargs: Any) -> Any:
        if not is_plan_hook(hook):
            return super().register_forward_pre_hook(hook, **kwargs)
        down = getattr(self, self.matrices[-1])
        mesh = down.device_mesh
        axes = [mesh] if mesh.ndim == 1 else [mesh[name] for name in mesh.mesh_dim_names]
        mesh_of = dict(zip(down.placements, axes, strict=True))
        self.ep_mesh, self.tp_mesh = mesh_of.get(Shard(0)), mesh_of.get(Shard(2))
        if self.ep_mesh is not None and len(down) % self.ep_mesh.size():
            raise ValueError(
                f"the expert parallel degree is {self.ep_mesh.size()}, but must divide the number "
                f"of experts, {len(down)}."
            )
        return None

    def register_forward_hook(self, hook: Callable, **kwargs: Any) -> Any:
        return None if is_plan_hook(hook) else super().register_forward_hook(hook, **kwargs)


def parallel_experts(*model_parts: nn.Module) -> list[Any]:
    """The `Experts` that have an `ep_mesh`. A pipeline stage may have none."""
    modules = (module for part in model_parts for module in part.modules())
    return [module for module in modules if isinstance(module, Experts) and module.ep_mesh]


class MXFP8GroupedExperts(Experts, GroupedExperts):
    matrices = ("w1", "w3", "w2")

    def weights(self) -> Weights:
        return Weights(matrix(self.w1), matrix(self.w3), matrix(self.w2))


class MXFP8GptOssExperts(Experts, GptOssGroupedExperts):
    matrices = ("mlp1_weight", "mlp2_weight")
    swiglu_limit: float

    def weights(self) -> Weights:
        down_bias = local(self.mlp2_bias)
        if self.tp_mesh is not None:
            down_bias = one_share(down_bias, self.tp_mesh)
        gate_up, down = matrix(self.mlp1_weight), matrix(self.mlp2_weight)
        return Weights(gate_up, None, down, local(self.mlp1_bias), down_bias, interleaved=True)

    def activation(self) -> Activation:
        return Activation("silu", alpha=1.702, limit=self.swiglu_limit, up_offset=1.0)


class MXFP8MoE(MoE):
    def forward(self, x: Tensor) -> Tensor:
        if not is_bare(uncompiled(self.reorderer), TokenReorderer):
            raise ValueError(
                "an MXFP8 layer sorts its own tokens, so it would skip the hook or the wrapper on "
                "its reorderer. Remove that, or add the layer to mxfp8.exclude."
            )
        # One cast serves the router and all experts, and their gradients add up at half the size.
        x_TD = x.to(result_dtype(x)).flatten(0, -2)
        router_TD = x_TD if x_TD.dtype == x.dtype or self._router_autocasts() else x.flatten(0, -2)
        scores_TK, ids_TK, counts = self.router(router_TD, self.expert_bias)
        with torch.no_grad():
            self.tokens_per_expert.add_(counts)

        own_TD = x_TD
        if (mesh := self._mesh_that_splits_tokens()) is not None:
            rank, ranks = mesh.get_local_rank(), mesh.size()
            own_TD, scores_TK = own_rows(x_TD, mesh), own_rows(scores_TK, mesh)
            ids_TK = ids_TK.chunk(ranks)[rank]
        shared = None if self.shared_experts is None else SharedExperts(self.shared_experts, x_TD)
        # A wrapper around the experts, such as a checkpoint, must not take in the shared ones.
        inside = shared if isinstance(self.experts, Experts) else None
        out_TD = self.experts(own_TD, Choices(scores_TK, ids_TK, inside))
        if shared is not None and inside is None:
            shared.start()
            shared.finish()
        if mesh is not None:  # TorchTitan sums the outputs of these ranks
            out_TD = F.pad(out_TD, (0, 0, rank * len(out_TD), (ranks - 1 - rank) * len(out_TD)))
        return (out_TD if shared is None else out_TD + shared.out_TD).view(x.shape)

    def _router_autocasts(self) -> bool:
        """Whether the router would make the same cast. Another may want its input in fp32."""
        router = uncompiled(self.router)
        return is_bare(router, Router) and is_bare(router.gate, nn.Linear)

    def _mesh_that_splits_tokens(self) -> DeviceMesh | None:
        """The tensor-parallel ranks, if their experts are whole. They all hold the same tokens."""
        gate = self.router.gate.weight
        replicated = isinstance(gate, DTensor) and gate.placements == (Replicate(),)
        return gate.device_mesh if replicated and self.experts.tp_mesh is None else None
