"""The module that `[job] custom_config_module` names. Importing it plugs us into TorchTitan."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from torchtitan.protocols.model_converter import register_model_converter

from titan_mxfp8.hosts.titan.converter import MXFP8Converter
from titan_mxfp8.hosts.titan.setup import register
from titan_mxfp8.nn.options import MXFP8


@dataclass
class Training:
    mixed_precision_reduce: Literal["float32", "bfloat16"] = "float32"
    """The type in which FSDP reduces gradients. TorchTitan serves both, but declares the first."""

    cuda_graph: bool = False
    """Replay the forward and backward pass as a CUDA graph, so that no Python runs in them."""


@dataclass
class Data:
    column: str = "text"
    """The field of each record that holds its text, in the "files" dataset."""


@dataclass
class Router:
    aux_loss: float = 0.0
    """The weight of the load-balancing loss."""

    def __post_init__(self) -> None:
        if type(self.aux_loss) not in (int, float) or not 0 <= self.aux_loss < math.inf:
            raise ValueError(f"aux_loss is {self.aux_loss!r}, but must be finite and 0 or more.")


@dataclass
class JobConfig:
    training: Training = field(default_factory=Training)
    mxfp8: MXFP8 = field(default_factory=MXFP8)
    data: Data = field(default_factory=Data)
    router: Router = field(default_factory=Router)
    model_args: dict[str, Any] = field(default_factory=dict)
    """Edits to any field of the flavor."""
    bf16: dict[str, Any] = field(default_factory=dict)
    """How a run with the converter left out saves the memory that it lacks."""


register()
register_model_converter(MXFP8Converter, "mxfp8")
