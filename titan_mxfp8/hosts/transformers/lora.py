"""PEFT's LoRA on experts. PEFT would add each adapter to its weight; we take its factors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ...layer.adapter import Adapter
from ...weights.frozen import FrozenWeight, refuse_change
from .experts import matrices


def patch(is_ours: Callable[[nn.Module], bool]) -> None:
    if find_spec("peft") is None:
        return
    _check_before_merging()
    _take_factors(is_ours)


def _check_before_merging() -> None:
    """PEFT drops each adapter as it merges it, so a refusal halfway would lose some."""
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer

    stock = BaseTuner._check_merge_allowed

    def check(tuner: Any) -> None:
        bases = [m.get_base_layer() for m in tuner.modules() if isinstance(m, BaseTunerLayer)]
        if any(isinstance(p, FrozenWeight) for base in bases for p in base.parameters()):
            refuse_change("`merge`")
        stock(tuner)

    BaseTuner._check_merge_allowed = check  # type: ignore[assignment, method-assign]


def _take_factors(is_ours: Callable[[nn.Module], bool]) -> None:
    from peft.tuners.lora import layer

    wrapper_class: Any = getattr(layer, "ParamWrapper", None)
    if not hasattr(wrapper_class, "get_delta_factors"):  # an older PEFT adds, as it always did
        return
    stock = wrapper_class._activate_lora

    def activate(wrapper: Any, names: list[str]) -> Any:
        experts = wrapper.get_base_layer()
        is_matrix = is_ours(experts) and wrapper.parameter_name in matrices(experts)
        active = [name for name in names if name in wrapper.lora_A]
        if is_matrix and active and not isinstance(wrapper.get_param(), DTensor):
            return _holding(experts, wrapper.parameter_name, _joined(wrapper, active))
        return stock(wrapper, names)

    wrapper_class._activate_lora = activate


def fuse_linears(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if hasattr(module, "lora_A"):  # so PEFT is there
            from .lora_linear import fuse

            fuse(module)


def _adapter(wrapper: Any, name: str) -> Adapter:
    """For the weight as it is stored. `get_delta_factors` would launch a cast for each factor."""
    a, b, E = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight, wrapper.num_experts
    first, second = a.reshape(E, -1, a.shape[1]), b.reshape(b.shape[0], -1, E).permute(2, 0, 1)
    adapter = Adapter(first, second, float(wrapper.scaling[name]))
    return adapter if wrapper._did_swap_in_out_features else adapter.transposed()


def _joined(wrapper: Any, names: list[str]) -> Adapter:
    """Adapters add up to one whose rank is the sum of theirs."""
    adapters = [_adapter(wrapper, name) for name in names]
    if len(adapters) == 1:
        return adapters[0]
    first = torch.cat([adapter.first * adapter.scale for adapter in adapters], 1)
    return Adapter(first, torch.cat([adapter.second for adapter in adapters], 2))


@contextmanager
def _holding(experts: Any, name: str, adapter: Adapter) -> Iterator[None]:
    before = getattr(experts, "mxfp8_adapters", {})
    experts.mxfp8_adapters = before | {name: adapter}
    try:
        yield
    finally:
        experts.mxfp8_adapters = before
