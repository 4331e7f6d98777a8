"""What the plugin adds to each of TorchTitan's trainers, whichever program builds it."""

import functools
import math
import sys
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torchtitan.components.checkpoint import CheckpointManager
from torchtitan.config import JobConfig
from torchtitan.protocols.train_spec import TrainSpec
from torchtitan.tools.logging import logger
from torchtitan.train import Trainer

from titan_mxfp8.exchange.nodes import make_node_groups
from titan_mxfp8.hosts.titan.balance import balance
from titan_mxfp8.hosts.titan.checkpoints import Checkpointer, check_settings
from titan_mxfp8.hosts.titan.exchange import wants_graphs
from titan_mxfp8.hosts.titan.graphs import use_graphs
from titan_mxfp8.hosts.titan.lookahead import load_batches_on_a_side_stream
from titan_mxfp8.hosts.titan.model_args import model_args_of
from titan_mxfp8.hosts.titan.moe import parallel_experts
from titan_mxfp8.hosts.titan.schedules import check_schedule
from titan_mxfp8.hosts.titan.stock_mx import MXFP8_CONVERTERS


def extend_trainers() -> None:
    _extend(Trainer)
    # TorchTitan's train.py, or a copy of it, defines the class again when it is the program.
    again = getattr(sys.modules["__main__"], "Trainer", Trainer)
    if "train_spec" in getattr(again, "__annotations__", ()) and not issubclass(again, Trainer):
        _extend(again)


def _extend(trainer_class: type[Trainer]) -> None:
    build, stock_step = trainer_class.__init__, trainer_class.train_step

    @functools.wraps(build)
    def __init__(trainer: Trainer, job_config: JobConfig) -> None:
        check_settings(job_config)
        check_schedule(job_config)
        if not (is_on := {*MXFP8_CONVERTERS} & set(job_config.model.converters)):
            logger.warning('MXFP8 is off and [mxfp8] has no effect: no converter is "mxfp8".')
        build(trainer, job_config)
        balance(trainer)
        if (
            is_on
            and trainer.parallel_dims.ep_enabled
            and (comm := job_config.comm).mode == "default"
        ):
            seconds = max(comm.init_timeout_seconds, comm.train_timeout_seconds)
            experts = parallel_experts(*trainer.model_parts)
            group = experts[0].ep_mesh.get_group() if experts else None
            make_node_groups(group, trainer.device, timedelta(seconds=seconds))
        if type(trainer.checkpointer) is CheckpointManager:
            Checkpointer.install(trainer)
            if dist.get_backend() != "fake":  # whose collectives leave any bits
                _stop_at_nan(trainer)
        if wants_graphs(job_config):
            use_graphs(trainer)
        # Another trainer's step may compute before its batches are loaded, or between them.
        is_stock = type(trainer).train_step is stock_step
        if is_on and is_stock and trainer.device.type == "cuda":
            load_batches_on_a_side_stream(trainer)

    trainer_class.__init__ = __init__
    trainer_class.train_spec = _SpecOfTheJob()


class _SpecOfTheJob:
    """As `Trainer.train_spec`, it fits the registered spec to each trainer's config."""

    def __set__(self, trainer: Trainer, spec: TrainSpec) -> None:
        config = trainer.job_config
        flavors = {config.model.flavor: model_args_of(config)}
        vars(trainer)["train_spec"] = replace(spec, model_args=flavors)


def _stop_at_nan(trainer: Trainer) -> None:
    """At a step that logs, where the numbers are on the host already."""
    log, checkpointer = trainer.metrics_processor.log, trainer.checkpointer

    def checked(step: int, loss: float, max_loss: float, grad_norm: float, **options: Any) -> None:
        log(step, loss, max_loss, grad_norm, **options)
        # All ranks must agree, and only the last stage of a pipeline knows the loss.
        if not math.isfinite(grad_norm + (0 if trainer.parallel_dims.pp_enabled else loss)):
            checkpointer.stop_diverged(step)

    trainer.metrics_processor.log = checked
