"""The "mxfp8" entry of TorchTitan's converter registry."""

import sys

from torch import nn
from torchtitan.config import JobConfig
from torchtitan.distributed import ParallelDims
from torchtitan.models.moe.moe import MoE
from torchtitan.protocols.train_spec import get_train_spec
from torchtitan.tools.logging import logger

from titan_mxfp8.errors import UsageError
from titan_mxfp8.hosts.titan.convert import Conversion
from titan_mxfp8.hosts.titan.exchange import ExchangeChoice
from titan_mxfp8.hosts.titan.moe import MXFP8MoE
from titan_mxfp8.nn.options import MXFP8
from titan_mxfp8.ops import stages
from titan_mxfp8.weights.projection import Policy


def refuse_deepep(job_config: JobConfig) -> None:
    if job_config.parallelism.expert_parallel_comm_backend != "standard":
        raise UsageError(
            "MXFP8 experts do their own token exchange, so they cannot use DeepEP. "
            'Set parallelism.expert_parallel_comm_backend = "standard".'
        )


class MXFP8Converter:
    def __init__(self, job_config: JobConfig, parallel_dims: ParallelDims) -> None:
        self.config: MXFP8 = job_config.mxfp8
        self.job_config, self.parallel_dims = job_config, parallel_dims
        self.exchange: ExchangeChoice | None = None

    def convert(self, model: nn.Module) -> None:
        dims = self.parallel_dims
        if self.config.experts:
            refuse_deepep(self.job_config)
        conversion = Conversion(
            model, self.config, dims.tp, dims.etp if dims.ep_enabled else dims.tp
        )
        # A pipeline would hold one cast for each microbatch in flight.
        conversion.apply(Policy(keep_casts=not dims.pp_enabled, add_to_grad=dims.world_size == 1))
        self._adapt_checkpointing(model)
        if conversion.moes:
            self._run_dual_pipe_in_turns()
        if conversion.moes and dims.ep_enabled:
            self.exchange = ExchangeChoice(model, self.job_config, dims)

    def post_optimizer_hook(self, model: nn.Module | list[nn.Module]) -> None:
        if self.exchange is not None:
            self.exchange.end_step()

    def _adapt_checkpointing(self, model: nn.Module) -> None:
        # A recomputation that stops at the last saved tensor skips down, combine and reply. A
        # stock layer may stop with its reply in flight, which would never be freed.
        if all(isinstance(m, MXFP8MoE) for m in model.modules() if isinstance(m, MoE)):
            self.job_config.activation_checkpoint.early_stop = True
        parallelize = get_train_spec(self.job_config.model.name).parallelize_fn
        kept_ops: set[object] = getattr(
            sys.modules[parallelize.__module__], "_op_sac_save_list", set()
        )
        (kept_ops.add if self.config.keep_gemms else kept_ops.discard)(stages.project.op)  # type: ignore[attr-defined]

    def _run_dual_pipe_in_turns(self) -> None:
        """Its two threads order their collectives by the plan's hooks, which we decline."""
        parallelism = self.job_config.parallelism
        was_on = parallelism.pipeline_parallel_expert_parallel_overlap
        parallelism.pipeline_parallel_expert_parallel_overlap = False
        is_dual = parallelism.pipeline_parallel_schedule.lower() == "dualpipev"
        if was_on and is_dual and self.parallel_dims.pp_enabled and self.parallel_dims.ep_enabled:
            logger.info("With MXFP8 experts, DualPipeV runs each forward and backward in turn")
