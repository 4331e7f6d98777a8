"""Run TorchTitan's `Trainer` on this rank."""

import logging
import os
import time
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torchtitan.train
from torchtitan.config import JobConfig
from torchtitan.tools.logging import init_logger, logger
from torchtitan.train import Trainer

from titan_mxfp8.errors import UsageError
from titan_mxfp8.titan.checks import check_world


def build_trainer(config: JobConfig, trainer_class: type[Trainer] = Trainer) -> Trainer:
    """A trainer that is ready for its first step. It joins the process group if there is one."""
    if config.comm.mode == "default":
        world_size = dist.get_world_size() if dist.is_initialized() else os.environ["WORLD_SIZE"]
        check_world(config, int(world_size))
    try:
        return trainer_class(config)
    except (ValueError, NotImplementedError, OSError) as error:
        # These are how TorchTitan and the converter refuse a config.
        raise UsageError(f"{config.job.config_file}: {error}") from error


def train(trainer: Trainer) -> None:
    """Take every step, and close the trainer."""
    # A barrier takes the place of the two seconds that rank 0 sleeps at the end.
    clock = SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda seconds: None)
    try:
        with mock.patch.object(torchtitan.train, "time", clock):
            trainer.train()
    finally:
        trainer.close()
    dist.barrier()


def run(config: JobConfig, trainer_class: type[Trainer] = Trainer) -> None:
    """A whole job, from torchrun's environment variables to the end of the process group."""
    _init_logger(config)
    try:
        trainer = build_trainer(config, trainer_class)
        if config.checkpoint.create_seed_checkpoint:
            trainer.checkpointer.save(curr_step=0, last_step=True)
            trainer.close()
        else:
            train(trainer)
    except torch.OutOfMemoryError as error:
        raise UsageError(
            f"rank {os.environ['RANK']} ran out of memory. Lower training.local_batch_size (now "
            f'{config.training.local_batch_size}), set activation_checkpoint.mode = "full", or '
            f"use more GPUs.\n{error}"
        ) from error
    dist.destroy_process_group()


def _init_logger(config: JobConfig) -> None:
    """Let one rank log: the one that knows the loss, unless LOG_RANK lists others."""
    world_size = int(os.environ["WORLD_SIZE"])
    loss_rank = world_size - world_size // config.parallelism.pipeline_parallel_degree
    if config.parallelism.pipeline_parallel_schedule == "ZBVZeroBubble":
        loss_rank = 0
    init_logger()
    if os.environ["RANK"] not in os.environ.setdefault("LOG_RANK", str(loss_rank)).split(","):
        logger.setLevel(logging.ERROR)
