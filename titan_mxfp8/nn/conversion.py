"""Finds what to convert in a module tree. A host says what its experts and its FFNs are."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..backends import backend_name
from ..formats import BLOCK
from ..layer.backward import serve_split_schedules
from ..layer.options import Options
from ..weights.all_gather import gather_in_mxfp8
from ..weights.projection import Policy
from .linear import MXFP8Linear, SharedInput, gains
from .options import MXFP8, matches
from .sharding import check_size

logger = logging.getLogger(__name__)


def _backend_of(config: MXFP8) -> str:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return backend_name(device, config.backend)


def is_worth_converting(inputs: int, outputs: int, config: MXFP8) -> bool:
    """Of a linear. The reference backend is there for its numerics, and gains at no size."""
    any_size = config.small_linears or _backend_of(config) == "reference"
    return gains(inputs, outputs) or (any_size and inputs % BLOCK == outputs % BLOCK == 0)


class Conversion:
    """The model is untouched until `apply`.

    `tp` and `experts_tp` are the tensor-parallel degrees that will cut the dense layers and the
    routed experts.
    """

    # Linears, by the names that the host gives them.
    high_precision: tuple[str, ...] = ()
    read_one_input: tuple[str, ...] = ()  # in the order of their calls
    inputs_sharded: tuple[str, ...] = ()
    not_sharded: tuple[str, ...] = ()  # tensor parallelism cuts the outputs of all others
    takes_sharded = False

    def __init__(self, model: nn.Module, config: MXFP8, tp: int = 1, experts_tp: int = 1) -> None:
        self.config, self.tp, self.experts_tp = config, tp, experts_tp
        self.modules: dict[str, Any] = dict(model.named_modules())
        self.backend = _backend_of(config)
        self.too_small: list[str] = []
        self.small_but_taken: set[str] = set()
        self._check_model(model)
        self.moes = [name for name in self.modules if config.experts and self._takes_moe(name)]
        self.linears = [
            name for name in self.modules if config.linears and self._takes_linear(name)
        ]
        if not self.moes and not self.linears:
            raise ValueError(f"mxfp8 found nothing to convert: {self._why_nothing()}")

    def apply(self, policy: Policy = Policy()) -> None:  # noqa: B008 (it is a tuple)
        options = self.config.for_layers(policy)
        for name in self.moes:
            self.convert_moe(name, options)
        for name in self.linears:
            linear = self.modules[name]
            linear.__class__, linear.options = MXFP8Linear, options
            linear.is_small = name in self.small_but_taken
            self.gather(linear, ["weight"], name)
        for module in self.modules.values():
            self._join_linears(module, options)
        serve_split_schedules()
        self._log()

    # What a host provides

    def is_moe(self, module: nn.Module) -> bool:
        raise NotImplementedError

    def is_converted(self, moe: nn.Module) -> bool:
        raise NotImplementedError

    def experts_name(self, name: str) -> str:
        """What `exclude` and the log call the routed experts of an MoE layer."""
        raise NotImplementedError

    def check_moe(self, name: str) -> None:
        """Raises a `ValueError` if the layer cannot be converted."""
        raise NotImplementedError

    def convert_moe(self, name: str, options: Options) -> None:
        raise NotImplementedError

    def fuse(self, parent: Any, options: Options) -> None:
        """Makes a `FusedFeedForward` of a module with three converted linears, if it is an FFN."""
        raise NotImplementedError

    # What all hosts share

    def gather(self, module: nn.Module, weights: Iterable[str], label: str) -> None:
        if self.config.all_gather == "mxfp8":
            gather_in_mxfp8(module, list(weights), label, self.config.backend)

    def _check_model(self, model: nn.Module) -> None:
        if not self.takes_sharded and any(isinstance(p, DTensor) for p in model.parameters()):
            raise ValueError("the model is sharded already. Call convert before any parallelism.")
        for entry in self.config.exclude:
            if not any(matches(name, [entry]) for name in self.modules):
                raise ValueError(
                    f'mxfp8.exclude: "{entry}" matches no module. An entry is whole dotted parts '
                    'of a module\'s name, such as "layers.1" or "attention.wk".'
                )

    def _takes_moe(self, name: str) -> bool:
        if not self.is_moe(moe := self.modules[name]) or self.is_converted(moe):
            return False
        if matches(self.experts_name(name), self.config.exclude):
            return False
        self.check_moe(name)
        return True

    def _takes_linear(self, name: str) -> bool:
        linear, last = self.modules[name], name.rpartition(".")[2]
        kept = [*self.high_precision, *self.config.exclude]
        if type(linear) is not nn.Linear or matches(name, kept):
            return False
        in_cut = self.tp if last in self.inputs_sharded else 1
        out_cut = 1 if last in self.inputs_sharded + self.not_sharded else self.tp
        inputs, outputs = linear.in_features // in_cut, linear.out_features // out_cut
        if not is_worth_converting(inputs, outputs, self.config):
            self.too_small.append(name)
            return False
        check_size(name, "an input width", linear.in_features, in_cut)
        check_size(name, "an output width", linear.out_features, out_cut)
        if not gains(inputs, outputs):
            self.small_but_taken.add(name)
        return True

    def _why_nothing(self) -> str:
        moes = list(filter(self.is_moe, self.modules.values()))
        if self.too_small:
            return (
                "every linear is too small to gain. mxfp8.small_linears = true converts those "
                f"whose widths are multiples of {BLOCK}."
            )
        if not self.config.experts and not self.config.linears:
            return "mxfp8.experts and mxfp8.linears are both false."
        has_linears = any(isinstance(module, MXFP8Linear) for module in self.modules.values())
        if has_linears or any(map(self.is_converted, moes)):
            return "the model is converted already."
        if not self.config.linears and not moes:
            return "the model has no MoE layer. For a dense model, set mxfp8.linears = true."
        return f"no layer of the chosen kinds is left by mxfp8.exclude = {self.config.exclude}."

    def _join_linears(self, parent: nn.Module, options: Options) -> None:
        """Fuse an FFN whose linears are converted, and let sibling projections share a cast."""
        converted = {name: m for name, m in parent.named_children() if isinstance(m, MXFP8Linear)}
        if len(converted) == 3 and all(linear.bias is None for linear in converted.values()):
            self.fuse(parent, options)
        readers = [converted[name] for name in self.read_one_input if name in converted]
        if len(readers) > 1:
            shared = SharedInput(readers[0], readers[-1])
            for reader in readers:
                reader.shared_input = shared

    def _log(self) -> None:
        converted = brief([*map(self.experts_name, self.moes), *self.linears])
        logger.info(f"MXFP8 on the {self.backend} backend: converted {converted}")
        if self.too_small:
            logger.info(
                f"MXFP8 leaves these as they are, too small to gain: {brief(self.too_small)}"
            )
        if self.backend == "reference":
            logger.warning(
                "The reference backend computes exact MXFP8 in plain PyTorch, and is slower than "
                'bf16. A speed-up needs a Hopper or Blackwell GPU, and mxfp8.backend = "auto".'
            )


def brief(names: Iterable[str]) -> str:
    """`layers.*.moe.experts (26)` for 26 names that differ only in their numbers."""
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"\b\d+\b", "*", name)].append(name or "the module")
    return ", ".join(f"{k} ({len(v)})" if len(v) > 1 else v[0] for k, v in alike.items())
