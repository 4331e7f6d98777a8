"""`convert` for a Transformers model, with or without PEFT's adapters."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ...layer.options import Options
from ...nn import conversion
from ...nn.linear import MXFP8Linear
from ...nn.options import MXFP8, matches
from ...nn.sharding import check_size
from ...weights.frozen import FrozenWeight, stored_in_mxfp8
from ...weights.projection import Policy
from . import attention, llama4, lora, router, setup
from .experts import NAME, matrices, takes_implementation

_ROUTERS = ("router", "gate", "indexer")
_HEADS = ("lm_head", "classifier", "score")


@dataclass
class Config(MXFP8):
    frozen: Literal["bf16", "mxfp8"] = "bf16"
    """How converted weights that need no gradient are stored: as they are, or in MXFP8 alone."""


def convert(model: nn.Module, **options: Any) -> nn.Module:
    setup.register()
    config = Config(**options)
    conversion = Conversion(model, config)
    frozen = conversion.frozen() if config.frozen == "mxfp8" else []
    conversion.apply()
    lora.fuse_linears(m for n, m in conversion.modules.items() if not matches(n, config.exclude))
    for module, name in frozen:  # one at a time, so that each frees more than it takes
        setattr(module, name, stored_in_mxfp8(getattr(module, name), config.backend))
    return model


class Conversion(conversion.Conversion):
    """An MoE layer is here its experts module."""

    read_one_input = (
        *("q_proj", "q_a_proj", "k_proj", "v_proj", "kv_a_proj_with_mqa"),
        *("gate_proj", "up_proj"),
    )
    takes_sharded = True  # Transformers shards a model as it loads it

    def __init__(self, model: nn.Module, config: MXFP8) -> None:
        kept = {*_ROUTERS, *_HEADS}
        for module in model.modules():
            kept.update(getattr(module, "adapter_layer_names", ()))
            kept.update(getattr(module, "_keep_in_fp32_modules_strict", None) or ())
        tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
        tied = [n for n, m in model.named_modules() if id(getattr(m, "weight", None)) in tables]
        self.high_precision = (*kept, *tied)
        self.llama4_layers = {
            experts: module
            for module in model.modules()
            if isinstance(module, llama4.Llama4TextMoe)
            for experts in llama4.experts_of(module)
        }
        self.joined: dict[str, list[Any]] = {}
        super().__init__(model, config)
        for name in self.linears:
            if "forward" in vars(self.modules[name]):
                raise ValueError(
                    f"{name}: MXFP8 replaces a linear's forward pass, but this one has another, as "
                    "a device_map or a tensor-parallel plan gives it. Convert with linears=False, "
                    f'or add "{name}" to exclude.'
                )

    def apply(self, policy: Policy = Policy()) -> None:  # noqa: B008 (it is a tuple)
        super().apply(policy)
        for three in self.joined.values():
            attention.join(*three)

    def _takes_linear(self, name: str) -> bool:
        """k and v are often too small to gain, but not as a part of q."""
        parent, _, last = name.rpartition(".")
        if last in attention.NAMES and (three := self._joint(parent)):
            check_size(name, "an input width", three[0].in_features)
            self.joined[parent] = three
            return True
        return super()._takes_linear(name)

    def _joint(self, name: str) -> list[Any]:
        three = attention.projections_of(self.modules[name])
        kept = [*self.high_precision, *self.config.exclude]
        if not three or any(matches(f"{name}.{last}", kept) for last in attention.NAMES):
            return []
        sizes = three[0].in_features, sum(linear.out_features for linear in three)
        return three if conversion.is_worth_converting(*sizes, self.config) else []

    def _check_model(self, model: nn.Module) -> None:
        super()._check_model(model)
        for name, module in self.modules.items():
            is_excluded = matches(name, self.config.exclude)
            if self.config.experts and not is_excluded and setup.is_foreign(name, module):
                raise setup.refusal(name, module, "Convert with experts=False and linears=True.")
            if is_excluded and setup.runs_in_mxfp8(module) and not self.is_converted(module):
                raise ValueError(
                    f"{name} is excluded, but the model runs it in MXFP8 already. Load the model "
                    f'without experts_implementation="{NAME}".'
                )

    def is_moe(self, module: nn.Module) -> bool:
        return takes_implementation(module) or module in self.llama4_layers

    def is_converted(self, moe: nn.Module) -> bool:
        return setup.is_converted(moe)

    def experts_name(self, name: str) -> str:
        return name

    def check_moe(self, name: str) -> None:
        experts = self.modules[name]
        if not takes_implementation(experts) and not setup.runs_in_mxfp8(experts):
            llama4.check(name, self.llama4_layers[experts])
        for size in experts.down_proj.shape[1:]:
            check_size(name, "a width", size)

    def convert_moe(self, name: str, options: Options) -> None:
        experts = self.modules[name]
        if takes_implementation(experts):
            experts.config = copy.copy(experts.config)  # all layers share one
            experts.config._experts_implementation_internal = NAME  # the setter reaches others
        else:
            llama4.switch(self.llama4_layers[experts], True)
        setup.prepare(experts)
        experts.mxfp8_options = options
        self.gather(experts, matrices(experts), name)
        block = name.rpartition(".experts")[0]
        for last, module in self.modules[block].named_children():
            if not matches(f"{block}.{last}", self.config.exclude):
                router.fuse(module, options.backend)

    def fuse(self, parent: Any, options: Options) -> None:
        """Each family has an MLP class of its own, and nothing says what one computes."""

    def frozen(self) -> list[tuple[nn.Module, str]]:
        """The weights to store in MXFP8, also of layers that an earlier call converted."""
        weights = []
        for name, module in self.modules.items():
            if matches(name, self.config.exclude):
                continue
            if name in self.moes or (self.is_moe(module) and self.is_converted(module)):
                weights += [(name, attribute) for attribute in matrices(module)]
            elif name in self.linears or isinstance(module, MXFP8Linear):
                weights.append((name, "weight"))
        found = []
        for name, attribute in weights:
            weight: Tensor = getattr(self.modules[name], attribute)
            if weight.requires_grad or isinstance(weight, FrozenWeight):
                continue
            if isinstance(weight, DTensor) or weight.is_meta:
                raise ValueError(
                    f'frozen="mxfp8" needs whole weights in memory, but {name}.{attribute} is '
                    "sharded or offloaded. Load the model on one device, or leave the option out."
                )
            found.append((self.modules[name], attribute))
        if not found:
            raise ValueError(
                'frozen="mxfp8" stores weights that need no gradient, but all those to convert '
                "need one. Add the adapters first, or call model.requires_grad_(False)."
            )
        return found
