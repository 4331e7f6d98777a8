"""For torchtitan 0.5: `--override titan_mxfp8.override.mxfp8`.

T tokens, K experts per token, E experts, D model width, H hidden width.
"""

import logging
import operator
from dataclasses import dataclass
from typing import Any

import spmd_types as spmd
import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.config.override import derive, override
from torchtitan.models.base.model import BaseModel
from torchtitan.models.common.activation import ClampedSwiGLU, LimitedSwiGLU, SwiGLU
from torchtitan.models.common.linear import (
    ColumnParallelLinear,
    GroupedLinear,
    Linear,
    RowParallelLinear,
)
from torchtitan.models.common.linear.linear import _LinearFunction
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe import token_dispatcher as dispatchers
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

from . import compat
from .formats import BLOCK, Activation
from .layer.checks import check_width
from .layer.experts import Weights, apply_experts
from .layer.linear import apply_linear
from .layer.options import Options
from .nn.conversion import brief, is_worth_converting
from .nn.options import MXFP8, matches
from .weights.all_gather import gather_in_mxfp8
from .weights.projection import Policy

logger = logging.getLogger(__name__)
compat.keep_gradients_in_flight()

# Exact types: a subclass, such as LoRA's, computes something else.
_PROJECTIONS = (GroupedLinear.Config, GptOssGroupedLinear.Config)
_ACTIVATIONS = {
    SwiGLU.Config: lambda own: Activation(),
    LimitedSwiGLU.Config: lambda own: Activation(limit=own.limit),
    ClampedSwiGLU.Config: lambda own: Activation("silu", own.alpha, own.limit, up_offset=1.0),
}
_DISPATCHERS = (dispatchers.LocalTokenDispatcher.Config, dispatchers.AllToAllTokenDispatcher.Config)
_HIGH_PRECISION = ("router", "indexer", "lm_head")


def _options(settings: MXFP8) -> Options:
    return settings.for_layers(Policy(keep_casts=False))  # this trainer always uses FSDP


def _prepare(projection: Any, settings: MXFP8, label: str) -> None:
    """Once tensor parallelism has cut its weight, and before FSDP does."""
    for width in projection.weight.shape[-2:]:
        check_width(f"each width of {label} on one rank", width)
    if settings.all_gather == "mxfp8":
        gather_in_mxfp8(projection, ["weight"], label, settings.backend)


class MXFP8RoutedExperts(RoutedExperts):
    """Keeps the stock parameters, and does the dispatch and the combine itself."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        mxfp8: MXFP8

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        activation = _ACTIVATIONS[type(config.activation_fn)](config.activation_fn)
        self.settings = config.mxfp8
        self.options = _options(config.mxfp8)._replace(activation=activation)

    def _parallelize(self, parallelism_context: Any) -> None:
        super()._parallelize(parallelism_context)
        for name in ("w13", "w2"):
            _prepare(getattr(self, name), self.settings, f"routed_experts.{name}")

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        routing_map_TE: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        name, recompute = self.remat_region_name("mxfp8"), self.remat_should_recompute("mxfp8")
        region = remat.region(self._experts, name, recompute=recompute)
        return region(x_TD, topk_scores_TK, topk_expert_ids_TK)

    def _experts(self, x_TD: Tensor, scores_TK: Tensor, ids_TK: Tensor) -> Tensor:
        group = dispatchers._ep_process_group()
        with spmd.no_typecheck():
            out_TD = apply_experts(x_TD, scores_TK, ids_TK, self._weights(), self.options, group)
        if spmd.is_type_checking():
            spmd.assert_type_like(out_TD, x_TD)
        return out_TD

    def _weights(self) -> Weights:
        gate_up_bias, down_bias = (getattr(w, "bias", None) for w in (self.w13, self.w2))
        gate_up_bias = None if gate_up_bias is None else gate_up_bias.flatten(1, 2)
        return Weights(self.w13.weight.flatten(1, 2), None, self.w2.weight, gate_up_bias, down_bias)


@spmd.register_autograd_function
class _TypedAsLinear(torch.autograd.Function):
    """Gives `out` the SPMD type that the stock linear's would have."""

    @staticmethod
    def spmd_typecheck(*, input: Tensor, weight: Tensor, bias: Any, out: Tensor) -> Any:
        spmd.rules.ignore(out)
        return _LinearFunction.spmd_typecheck(input=input, weight=weight, bias=bias)

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, out: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None, Tensor]:
        return None, None, None, grad


def _linear_in_mxfp8(stock: Any) -> Any:
    """The config of a subclass that keeps the stock collectives and remat regions."""

    class MXFP8Linear(stock):
        @dataclass(kw_only=True, slots=True)
        class Config(stock.Config):
            mxfp8: MXFP8
            name: str

        def __init__(self, config: Config) -> None:
            super().__init__(config)
            self.settings, self.label = config.mxfp8, config.name
            self.options = _options(config.mxfp8)

        def _parallelize(self, parallelism_context: Any) -> None:
            super()._parallelize(parallelism_context)
            _prepare(self, self.settings, self.label)

        def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            with spmd.no_typecheck():
                matrix, vector = self._flatten_weight_and_bias(weight, bias)
                out = apply_linear(x, matrix, vector, self.options)
            return _TypedAsLinear.apply(x, weight, bias, out) if spmd.is_type_checking() else out

    return MXFP8Linear.Config


_LINEARS = {
    stock.Config: _linear_in_mxfp8(stock)
    for stock in (Linear, ColumnParallelLinear, RowParallelLinear)
}


def _obstacle(config: Any) -> str | None:
    kinds = type(config.w13), type(config.w2), type(config.activation_fn)
    if type(config) is not RoutedExperts.Config:
        return f"they are {type(config).__qualname__}"
    if not {*kinds[:2]} <= {*_PROJECTIONS} or kinds[2] not in _ACTIVATIONS:
        return f"they are made of {', '.join(kind.__qualname__ for kind in kinds)}"
    if config.output_postprocess is not None:
        return "they have an output_postprocess"
    if type(config.token_dispatcher) not in _DISPATCHERS:
        return f"their dispatcher is {type(config.token_dispatcher).__qualname__}"
    return None


def _experts(config: Any, settings: MXFP8) -> Any:
    if obstacle := _obstacle(config):
        raise ValueError(
            f"MXFP8 cannot replace these experts: {obstacle}. It computes plain, limited and "
            "clamped SwiGLU, with the stock dispatcher. Drop the override, or the transform that "
            "changed them."
        )
    check_width("the model width", config.w2.out_features)
    check_width("the experts' hidden size", config.w2.in_features)
    return derive(config, MXFP8RoutedExperts.Config, mxfp8=settings)


def _replacement(name: str, config: Any, settings: MXFP8) -> Any:
    if isinstance(config, RoutedExperts.Config):
        return _experts(config, settings) if settings.experts else None
    if not settings.linears or type(config) not in _LINEARS or matches(name, _HIGH_PRECISION):
        return None
    inputs, outputs = config.in_features, config.out_features
    if outputs % BLOCK or not is_worth_converting(inputs, outputs * config.num_linears, settings):
        return None
    own = {"mxfp8": settings, "name": name, "inplace_wgrad_accum": False}
    return derive(config, _LINEARS[type(config)], **own)


@override(target=RoutedExperts.Config, description="Routed experts in MXFP8")
def mxfp8(
    config: Any, *, dispatch: Any = "mxfp8", all_gather: Any = "mxfp8", backend: Any = "auto"
) -> Any:
    return _experts(config, MXFP8(dispatch=dispatch, all_gather=all_gather, backend=backend))


@override(target=BaseModel.Config, description="MXFP8, with every option")
def mxfp8_except(model: Any, **options: Any) -> Any:
    """An override is not told its module's name, so this one claims the whole model."""
    settings = MXFP8(**options)
    nodes = [*model.traverse(RoutedExperts.Config), *model.traverse(Linear.Config)]
    for entry in settings.exclude:
        if not any(matches(name, [entry]) for name, *_ in nodes):
            raise ValueError(
                f'exclude: "{entry}" matches no routed experts and no linear. An entry is whole '
                'dotted parts of their name, such as "layers.1".'
            )
    replaced = []
    for name, config, parent, field in nodes:
        if not matches(name, settings.exclude) and (new := _replacement(name, config, settings)):
            (operator.setitem if isinstance(parent, list) else setattr)(parent, field, new)
            replaced.append(name)
    if not replaced:
        raise ValueError(
            f"mxfp8 found nothing to convert with {options}. For a dense model set linears, and "
            "for a narrow one small_linears."
        )
    logger.info(f"MXFP8: converted {brief(replaced)}")
    return model
