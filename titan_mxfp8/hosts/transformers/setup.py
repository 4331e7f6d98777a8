"""Plugs us into Transformers, and sees to it that a model which asks for MXFP8 gets it."""

from functools import cache, wraps
from typing import Any

from torch import nn
from transformers import PreTrainedModel, modeling_utils
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ...weights.frozen import FrozenWeight
from . import llama4, lora
from .experts import NAME, mxfp8_experts_forward, takes_implementation


def runs_in_mxfp8(module: Any) -> bool:
    if takes_implementation(module):
        return module.config._experts_implementation == NAME
    return isinstance(module, llama4.MXFP8Llama4Experts)


def _is_served(module: nn.Module) -> bool:
    return takes_implementation(module) or isinstance(module, llama4.Llama4TextExperts)


def is_foreign(name: str, module: nn.Module) -> bool:
    """Whether these are routed experts with a forward pass that we cannot reach."""
    kind = type(module).__name__
    are_experts = name.endswith(".experts") or (kind.endswith("Experts") and "Shared" not in kind)
    return are_experts and not any(map(_is_served, module.modules()))


def refusal(name: str, module: nn.Module, fix: str) -> ValueError:
    return ValueError(
        f"{name}: MXFP8 serves the experts that follow Transformers' experts_implementation, and "
        f"Llama 4's, but these are {type(module).__name__}. {fix}"
    )


class _Registers:
    """Plugs us into the process that unpickles a model."""

    def __init__(self) -> None:
        register()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Registers, ()


def prepare(experts: Any) -> None:
    # A forward pass that finds fewer runs under expert parallelism, whichever config says so.
    experts.mxfp8_num_experts = experts.down_proj.shape[0]
    experts.mxfp8_registers = _Registers()


def is_converted(module: nn.Module) -> bool:
    return any(hasattr(part, "mxfp8_options") for part in module.modules())


def _follow(model: nn.Module, implementation: Any) -> None:
    """Transformers ignores the choice for experts that are not of its interface."""
    wanted = NAME in (implementation.values() if type(implementation) is dict else [implementation])
    for name, module in model.named_modules():
        if isinstance(module, llama4.MXFP8Llama4Moe):
            llama4.switch(module, wanted or is_converted(module))
        elif wanted and isinstance(module, llama4.Llama4TextMoe):
            llama4.check(name, module)
            llama4.switch(module, True)
        elif wanted and is_foreign(name, module):
            raise refusal(name, module, f'Load this model without experts_implementation="{NAME}".')
        elif wanted and _is_served(module):
            prepare(module)
        elif _is_served(module) and not is_converted(module):
            vars(module).pop("mxfp8_registers", None)


@cache
def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register(NAME, mxfp8_experts_forward)
    lora.patch(runs_in_mxfp8)
    post_init, choose = PreTrainedModel.post_init, PreTrainedModel.set_experts_implementation

    @wraps(post_init)
    def built(model: Any) -> None:
        if model.config._experts_implementation == NAME:
            _follow(model, NAME)
        post_init(model)

    @wraps(choose)
    def chosen(model: Any, experts_implementation: Any) -> None:
        _follow(model, experts_implementation)
        choose(model, experts_implementation)

    # `save_pretrained` calls this once it has chosen what to save, and then reads raw memory.
    untie = modeling_utils.remove_tied_weights_from_state_dict

    def plain(state: dict[str, Any], model: Any) -> dict[str, Any]:
        frozen = {k: w.dequantize().cpu() for k, w in state.items() if isinstance(w, FrozenWeight)}
        return untie(state | frozen, model)

    modeling_utils.remove_tied_weights_from_state_dict = plain  # type: ignore[assignment]
    PreTrainedModel.post_init = built  # type: ignore[assignment, method-assign]
    PreTrainedModel.set_experts_implementation = chosen  # type: ignore[assignment, method-assign]
