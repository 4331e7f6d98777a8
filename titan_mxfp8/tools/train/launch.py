"""Run TorchTitan's `Trainer` on this rank."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torchtitan.config import JobConfig
from torchtitan.tools.logging import init_logger, logger
from torchtitan.train import Trainer

from titan_mxfp8.errors import UsageError
from titan_mxfp8.hosts.titan import patches
from titan_mxfp8.tools.locks import claim
from titan_mxfp8.tools.train.checks import check_world


def build_trainer(config: JobConfig, trainer_class: type[Trainer] = Trainer) -> Trainer:
    """A trainer that is ready for its first step. It joins the process group if there is one."""
    if config.comm.mode == "default":
        world_size = dist.get_world_size() if dist.is_initialized() else os.environ["WORLD_SIZE"]
        check_world(config, int(world_size))
    try:
        return trainer_class(config)
    except (ValueError, NotImplementedError, OSError, ImportError, AssertionError) as error:
        if not str(error):
            raise
        # This is how TorchTitan and the converter refuse a config.
        raise UsageError(f"{config.job.config_file}: {str(error).strip()}") from error


def train(trainer: Trainer) -> None:
    """Take every step, and close the trainer."""
    patches.skip_last_sleep()
    try:
        trainer.train()
    except OSError as error:  # a profile or a log that cannot be written, a stream that broke
        raise UsageError(f"{trainer.job_config.job.config_file}: {error}") from error
    finally:
        trainer.close()
    dist.barrier(device_ids=[trainer.device.index] if trainer.device.type == "cuda" else None)


def run(config: JobConfig, trainer_class: type[Trainer] = Trainer) -> None:
    """A whole job, from torchrun's environment variables to the end of the process group."""
    _init_logger(config)
    with _checkpoint_lock(config), _explain_out_of_memory(config):
        trainer = build_trainer(config, trainer_class)
        if config.checkpoint.create_seed_checkpoint:
            trainer.checkpointer.save(curr_step=0, last_step=True)
            trainer.close()
        elif config.comm.mode != "local_tensor":  # in that mode TorchTitan only builds the model
            train(trainer)
    dist.destroy_process_group()


def _checkpoint_lock(config: JobConfig) -> contextlib.AbstractContextManager[None]:
    """Keep a second job from mixing its checkpoints with ours."""
    if os.environ["RANK"] != "0" or not config.checkpoint.enable or config.checkpoint.load_only:
        return contextlib.nullcontext()
    # Beside the folder, not in it: TorchTitan resumes from a folder that exists.
    folder = Path(config.job.dump_folder, config.checkpoint.folder)
    return claim(Path(f"{folder}.lock"), "Give job.dump_folder another folder for checkpoints.")


def is_out_of_memory(error: Exception) -> bool:
    on_cpu = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
    return on_cpu or isinstance(error, torch.OutOfMemoryError)


@contextlib.contextmanager
def _explain_out_of_memory(config: JobConfig) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        graph = "turn training.cuda_graph off, " * config.training.cuda_graph
        raise UsageError(
            f"rank {os.environ['RANK']} ran out of memory. Lower training.local_batch_size (now "
            f"{config.training.local_batch_size}) or training.seq_len (now "
            f'{config.training.seq_len}), set activation_checkpoint.mode = "full", {graph}or use '
            f"more GPUs.\n{error}"
        ) from error


def _init_logger(config: JobConfig) -> None:
    """Let one rank log: the one that knows the loss, unless LOG_RANK lists others."""
    world_size = int(os.environ["WORLD_SIZE"])
    loss_rank = world_size - world_size // config.parallelism.pipeline_parallel_degree
    if config.parallelism.pipeline_parallel_schedule == "ZBVZeroBubble":
        loss_rank = 0
    init_logger()
    if os.environ["RANK"] not in os.environ.setdefault("LOG_RANK", str(loss_rank)).split(","):
        logger.setLevel(logging.ERROR)
