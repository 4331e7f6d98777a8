"""The `[mxfp8]` section of a config, which is also the options of `convert`."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from ..layer.options import Options
from ..weights.projection import Policy


@dataclass
class MXFP8:
    experts: bool = True
    """Convert the routed experts."""

    linears: bool = False
    """Convert attention projections, dense FFNs and shared experts."""

    small_linears: bool = False
    """With `linears`, also convert those too small to gain: to study the loss of a small model."""

    exclude: list[str] = field(default_factory=list)
    """Modules to leave alone, such as "layers.1" or "attention.wk". Matches whole dotted parts."""

    dispatch: Literal["mxfp8", "bf16"] = "mxfp8"
    """The format of tokens in the expert-parallel exchange."""

    exchange: Literal["auto", "all_to_all", "peer_memory"] = "auto"
    """How tokens travel within a node. "auto" times both ways on TorchTitan's first steps."""

    all_gather: Literal["mxfp8", "bf16"] = "mxfp8"
    """The format of converted weights in the FSDP all-gather."""

    keep_gemms: bool = False
    """Under op-level checkpointing, keep the results of our GEMMs, so that none runs twice."""

    backend: Literal["auto", "reference"] = "auto"
    """The fastest backend for the device, or exact MXFP8 in plain PyTorch."""

    def __post_init__(self) -> None:
        # TorchTitan's own reader checks no value: it would take "false" for true.
        for option in fields(self):
            value = getattr(self, option.name)
            if rule := _broken_rule(value, option.type):
                raise ValueError(f"mxfp8.{option.name} is {value!r}, but must be {rule}.")

    def for_layers(self, policy: Policy) -> Options:
        """Until a host has tried peer memory, "auto" is the all-to-all."""
        exchange = "all_to_all" if self.exchange == "auto" else self.exchange
        return Options(
            backend=self.backend, dispatch=self.dispatch, exchange=exchange, policy=policy
        )


def matches(name: str, entries: Iterable[str]) -> bool:
    """The rule of `exclude`: an entry is whole dotted parts of a module's name."""
    return any(entry and f".{entry}." in f".{name}." for entry in entries)


def _broken_rule(value: Any, hint: Any) -> str | None:
    if hint is bool:
        return None if isinstance(value, bool) else "true or false"
    if hint == list[str]:
        names = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
        return None if names else 'a list of module names, such as ["layers.1"]'
    return None if value in get_args(hint) else " or ".join(map(repr, get_args(hint)))
