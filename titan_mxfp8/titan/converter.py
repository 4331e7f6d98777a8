"""The "mxfp8" entry of TorchTitan's converter registry."""

from torch import nn
from torchtitan.config import JobConfig
from torchtitan.distributed import ParallelDims

from titan_mxfp8.ops.experts import Options
from titan_mxfp8.titan.convert import convert_with
from titan_mxfp8.titan.options import MXFP8


class MXFP8Converter:
    def __init__(self, job_config: JobConfig, parallel_dims: ParallelDims) -> None:
        self.config: MXFP8 = job_config.mxfp8
        self.parallel_dims = parallel_dims

    def convert(self, model: nn.Module) -> None:
        dims = self.parallel_dims
        options = Options(
            keep_weights=not (dims.fsdp_enabled or dims.ep_enabled or dims.pp_enabled),
            add_to_grad=dims.world_size == 1,
        )
        convert_with(model, self.config, options)

    def post_optimizer_hook(self, model: nn.Module | list[nn.Module]) -> None:
        """Nothing to do: no cast outlives a step."""
