"""`convert`: turn the modules of a TorchTitan model into their MXFP8 forms."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torchtitan.models.gpt_oss.model.moe import GptOssGroupedExperts
from torchtitan.models.moe.moe import GroupedExperts, MoE
from torchtitan.tools.logging import logger

from titan_mxfp8.backends import backend_name
from titan_mxfp8.ops.experts import Options
from titan_mxfp8.titan.moe import MXFP8GptOssExperts, MXFP8GroupedExperts, MXFP8MoE
from titan_mxfp8.titan.options import MXFP8

_EXPERTS = {GroupedExperts: MXFP8GroupedExperts, GptOssGroupedExperts: MXFP8GptOssExperts}


def convert(model: nn.Module, **options: Any) -> nn.Module:
    """Convert a module tree in place, before any parallelism, and return it.

    The options are those of the `[mxfp8]` section. Parameters and state-dict keys stay as they are.
    """
    convert_with(model, MXFP8(**options), Options())
    return model


def convert_with(model: nn.Module, config: MXFP8, options: Options) -> None:
    options = replace(options, backend=config.backend)
    modules = dict(model.named_modules())
    for entry in config.exclude:
        if not any(_matches(entry, name) for name in modules):
            raise ValueError(
                f'mxfp8.exclude: "{entry}" matches no module. An entry is whole dotted parts of '
                'a module\'s name, such as "layers.1" or "attention.wk".'
            )
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise ValueError("the model is sharded already. Call convert before any parallelism.")
    converted = []
    for name, moe in modules.items():
        fqn = f"{name}.experts".lstrip(".")
        if not isinstance(moe, MoE) or any(_matches(entry, fqn) for entry in config.exclude):
            continue
        moe.__class__, moe.experts.__class__ = MXFP8MoE, _EXPERTS[type(moe.experts)]
        moe.experts.fqn = fqn
        moe.experts.options = replace(
            options,
            score_before_experts=moe.score_before_experts,
            swiglu_limit=getattr(moe.experts, "swiglu_limit", None),
        )
        moe.experts.check_sizes()
        converted.append(fqn)
    if not converted:
        raise ValueError("the mxfp8 converter found nothing to convert.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    logger.info(f"MXFP8 on the {backend_name(device, config.backend)} backend: {_brief(converted)}")


def _matches(entry: str, name: str) -> bool:
    return bool(entry) and f".{entry}." in f".{name}."


def _brief(names: Iterable[str]) -> str:
    """`layers.*.moe.experts (26)` for 26 names that differ only in their numbers."""
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"\b\d+\b", "*", name)].append(name)
    return ", ".join(f"{k} ({len(v)})" if len(v) > 1 else v[0] for k, v in alike.items())
