"""The forward pass of Transformers' experts.

T tokens, K experts per token, D model width.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils.parametrize import is_parametrized

from ...formats import Activation
from ...layer import decode
from ...layer.adapted import adapted_experts, are_frozen
from ...layer.experts import Weights, apply_experts
from ...layer.options import Options
from ...layer.unfused import unfused_experts
from ...nn.linear import without_fp16
from ...weights.frozen import FrozenWeight
from .activations import activation_of

NAME = "mxfp8"
_DEFAULTS = Options()


def takes_implementation(module: nn.Module) -> bool:
    """Transformers gives this attribute to the experts that follow `experts_implementation`."""
    return "is_concatenated" in vars(module)  # a wrapper would pass `hasattr` on


def matrices(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def options_of(experts: Any) -> Options:
    return getattr(experts, "mxfp8_options", _DEFAULTS).of(experts)


def mxfp8_experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Takes [T, D], [T, K] and [T, K], under the names that Transformers gives them."""
    if getattr(experts, "has_post_expert_norm", False):
        raise ValueError(
            f"MXFP8 sums the experts' outputs as they are, but {type(experts).__name__} normalizes "
            'each. Use experts_implementation="grouped_mm" for this model.'
        )
    names, has_gate = matrices(experts), experts.has_gate
    first, down = [getattr(experts, name) for name in names]
    biases = [getattr(experts, f"{name}_bias") if experts.has_bias else None for name in names]
    weights = Weights(
        first if has_gate else None,
        None if has_gate else first,
        down,
        biases[0],
        biases[1],
        interleaved=not experts.is_concatenated,
        flipped=experts.is_transposed,
    )
    activate = experts._apply_gate if has_gate else experts.act_fn
    layer = experts, weights, options_of(experts), activate, activation_of(experts)
    is_sharded = down.shape[0] < getattr(experts, "mxfp8_num_experts", 0)
    return (_own_share if is_sharded else run)(hidden_states, top_k_weights, top_k_index, *layer)


@torch.compiler.disable  # the number of rows depends on the data
def _own_share(
    x_TD: Tensor,
    scores_TK: Tensor,
    ids_TK: Tensor,
    experts: Any,
    weights: Weights,
    options: Options,
    *gating: Any,
) -> Tensor:
    """Under expert parallelism, another rank's slot has the id after this rank's last."""
    is_own_TK = ids_TK != weights.down.shape[0]
    options = options._replace(num_rows=int(is_own_TK.sum()))
    return run(x_TD, scores_TK, ids_TK.where(is_own_TK, -1), experts, weights, options, *gating)


def run(
    x_TD: Tensor,
    scores_TK: Tensor,
    ids_TK: Tensor,
    experts: Any,
    weights: Weights,
    options: Options,
    activate: Callable[[Tensor], Tensor],
    activation: Activation | None = None,
) -> Tensor:
    """The fused layer if there is an `activation`. With adapters, the matrices must be frozen."""
    _check(experts, weights)
    held = getattr(experts, "mxfp8_adapters", {})
    is_decoding = options.num_rows is None and decode.is_decoding(ids_TK, weights)
    rows_TD = without_fp16(x_TD)
    if activation is not None:
        options = options._replace(activation=activation)
        if not held:
            layer = decode.decoded_experts if is_decoding else apply_experts
            return layer(rows_TD, scores_TK, ids_TK, weights, options).to(x_TD.dtype)

    adapters: list[Any] = [held.get(name) for name in matrices(experts)]
    if weights.flipped:
        adapters = [adapter and adapter.transposed() for adapter in adapters]
    if is_decoding:
        adapters = [adapter and decode.chosen(adapter, ids_TK) for adapter in adapters]
        weights, ids_TK = decode.chosen(weights, ids_TK), decode.own_ids(ids_TK)
    routed = rows_TD, scores_TK, ids_TK, weights, options
    if activation is not None and are_frozen(weights):
        out_TD = adapted_experts(*routed, *adapters)
    else:
        out_TD = unfused_experts(*routed, activate, *adapters)
    return out_TD.to(x_TD.dtype)


def _check(experts: Any, weights: Weights) -> None:
    if isinstance(weights.down, DTensor):
        raise ValueError(
            "MXFP8 needs a plan that gives the experts local shards, as moe_tp_experts does, "
            f"but {type(experts).__name__} got DTensors. Use FSDP for this model."
        )
    originals = experts.parametrizations.parameters() if is_parametrized(experts) else ()
    if any(isinstance(original, FrozenWeight) for original in originals):
        raise ValueError(
            "what is added to a weight that is stored in MXFP8 would be rounded away, but "
            f"{type(experts).__name__} has a parametrization. Use LoRA from peft 0.22 or later, or "
            'convert without frozen="mxfp8".'
        )
