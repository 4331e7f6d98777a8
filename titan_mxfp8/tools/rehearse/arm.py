"""Rehearses one arm. It takes over its process: the process group, the compiler and the GPU."""

import logging
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torchtitan.config import JobConfig
from torchtitan.protocols.train_spec import get_train_spec
from torchtitan.tools.logging import init_logger, logger

from titan_mxfp8.errors import UsageError
from titan_mxfp8.exchange.window import unfit
from titan_mxfp8.hosts.titan import exchange
from titan_mxfp8.hosts.titan.model_args import model_args_of
from titan_mxfp8.hosts.titan.moe import parallel_experts
from titan_mxfp8.hosts.titan.stock_mx import MXFP8_CONVERTERS
from titan_mxfp8.hosts.titan.stopwatch import Stopwatch
from titan_mxfp8.tools.train.checks import check_world
from titan_mxfp8.tools.train.config import load_config
from titan_mxfp8.tools.train.launch import build_trainer, is_out_of_memory

from . import breakdown, mirror
from .trainer import Rehearsal
from .wire import Wire

WARM_UP = 2  # steps: one compiles, and one meets the optimizer's state
TIMED_SECONDS = 3
RESERVED_GIB = 3  # for CUDA's context and NCCL's buffers
MOST_PARAMETERS_ON_A_CPU = 200_000_000

# No tokenizer, dataset or checkpoint is read, and nothing is written.
_QUIET = (
    "model.hf_assets_path=bytes",
    "model.tokenizer_path=None",
    "training.dataset=stdlib",
    "training.dataset_path=None",
    "validation.enable=false",
    "validation.dataset=stdlib",
    "validation.dataset_path=None",
    "checkpoint.enable=false",
    "checkpoint.initial_load_path=None",
    "checkpoint.initial_load_in_hf=false",
    "checkpoint.load_step=-1",
    "checkpoint.create_seed_checkpoint=false",
    "metrics.enable_tensorboard=false",
    "metrics.enable_wandb=false",
    "job.save_config_file=None",
    "comm.mode=default",
    "training.steps=1000000",  # the timing must not outlast the learning rate's schedule
    "lr_scheduler.total_steps=None",
)


class Job(NamedTuple):
    source: str
    overrides: list[str]
    gpus: int
    wire: Wire


def _config(job: Job, arm: str, scratch: str) -> JobConfig:
    words = [*job.overrides, *(f"--{word}" for word in _QUIET), f"--job.dump_folder={scratch}"]
    converters = load_config(job.source, words).model.converters
    if not set(converters) & set(MXFP8_CONVERTERS):
        words.append(f"--model.converters={','.join([*converters, 'mxfp8'])}")
    config = load_config(job.source, words, bf16=arm == "bf16")
    if (stages := config.parallelism.pipeline_parallel_degree) > 1:
        raise UsageError(
            f"parallelism.pipeline_parallel_degree is {stages}, but a pipeline's stages do not "
            "mirror each other, so it cannot be rehearsed. For the speed of one stage, give "
            f"--parallelism.pipeline_parallel_degree 1 --gpus {max(job.gpus // stages, 1)} and its "
            "--model_args.n_layers."
        )
    check_world(config, job.gpus, "--gpus")
    return config


def _check_size_on_a_cpu(config: JobConfig) -> None:
    with torch.device("meta"):
        model = get_train_spec(config.model.name).model_cls(model_args_of(config))
    if (count := sum(p.numel() for p in model.parameters())) > MOST_PARAMETERS_ON_A_CPU:
        raise UsageError(
            f"the model has {count:,} parameters, but with no GPU a rehearsal takes at most "
            f"{MOST_PARAMETERS_ON_A_CPU:,}. Use a GPU, or shrink it with [model_args]."
        )


def rehearse(job: Job, arm: str) -> dict[str, Any]:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(job.gpus))
    os.environ.update(LOCAL_WORLD_SIZE=str(job.wire.gpus_per_node))
    os.environ.pop("GROUP_RANK", None)  # every peer would mirror it, and so seem to share our node
    began = time.monotonic()

    def say(text: str) -> None:
        print(f"[{time.monotonic() - began:4.0f} s] {arm}: {text}", file=sys.stderr, flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        config = _config(job, arm, scratch)
        init_logger()
        logger.setLevel(logging.ERROR)
        exchange.logger.setLevel(logging.INFO)  # its choice, and the reason
        if not torch.cuda.is_available():
            _check_size_on_a_cpu(config)
        sent = mirror.join(job.gpus, job.wire)
        say("building the model")
        try:
            measured = _measure(build_trainer(config, Rehearsal), sent, say)
            measured["tokens_ms"] = job.wire.milliseconds_on_links(measured["bytes"]["all_to_all"])
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            say("out of memory")
            measured = {"step_ms": None, "peak_gib": None, "bytes": None, "fits": False}
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    return {"device": device, **measured, "to_fit": [] if measured["fits"] else _to_fit(config)}


def _step_times(step: Callable[[], None], device: torch.device) -> list[float]:
    """In milliseconds. Nothing waits between the steps, as in training."""
    stopwatch = Stopwatch(device)
    deadline = time.monotonic() + TIMED_SECONDS * stopwatch.on_gpu
    while len(stopwatch.marks) < 3 or time.monotonic() < deadline:
        step()
        stopwatch.lap()
    return stopwatch.milliseconds()


def _per_step(sent: mirror.Bytes, steps: int) -> mirror.Bytes:
    return {
        kind: {link: round(size / steps) for link, size in by_link.items()}
        for kind, by_link in sent.items()
    }


def _measure(trainer: Rehearsal, sent: mirror.Bytes, say: Callable[[str], None]) -> dict[str, Any]:
    batches, on_gpu = trainer.batch_generator(trainer.dataloader), trainer.device.type == "cuda"

    def step() -> None:
        trainer.step += 1
        trainer.train_step(batches)

    experts = parallel_experts(*trainer.model_parts)
    options = trainer.job_config.mxfp8
    mesh = experts[0].ep_mesh if experts and options.exchange == "auto" else None
    chooses = mesh and not unfit(mesh.get_group(), trainer.device, options.backend)
    for index in range(exchange.steps_to_choose(trainer.job_config) if chooses else WARM_UP):
        if index < WARM_UP:
            say("warming up" if index else "the first step, which compiles")
        step()
    say("timing")
    sent.update(mirror.no_bytes())
    tokens = trainer.ntokens_seen
    times = _step_times(step, trainer.device)
    step_ms, dims = statistics.median(times), trainer.parallel_dims
    tokens = (trainer.ntokens_seen - tokens) / len(times) / dims.non_data_parallel_size
    memory = trainer.metrics_processor.device_memory_monitor
    peak = memory.get_peak_stats()
    result = {
        "step_ms": step_ms,
        "tokens_per_second": tokens / step_ms * 1e3,
        "peak_gib": peak.max_active_gib,
        "reserved_gib": peak.max_reserved_gib,
        "room_gib": memory.device_capacity_gib - RESERVED_GIB,
        "fits": peak.max_active_gib <= memory.device_capacity_gib - RESERVED_GIB,
        "bytes": _per_step(sent, len(times)),
        "steps_ms": times,
        "exchange": experts[0].options.exchange if experts else None,
        "cuda_graph": hasattr(trainer, "graphs") and bool(trainer.graphs.graphs),
    }
    if on_gpu:
        say("profiling")
        kernels = breakdown.kernels_of(step)
        result["split_ms"] = breakdown.split(kernels, step_ms)
        result["kernels_ms"] = breakdown.by_name(kernels)
        result["exposed_tokens_ms"] = breakdown.exposed_tokens_ms(kernels)
    if result["cuda_graph"]:  # the mirror does not hear a replay's collectives
        trainer.graphs.release()
        sent.update(mirror.no_bytes())
        step()
        result["bytes"] = _per_step(sent, 1)
    # A GPU multiplies NaN faster than numbers, since it draws less power.
    if not all(
        getattr(p, "to_local", p.detach)().isfinite().all()
        for p in trainer.model_parts[0].parameters()
    ):
        raise UsageError("the weights became NaN, so the times would be wrong. Lower optimizer.lr.")
    return result


def _to_fit(config: JobConfig) -> list[str]:
    """The settings that would save memory, the cheapest first."""
    training, advice = config.training, []
    if exchange.wants_graphs(config):
        advice.append("--training.cuda_graph false")
    if config.activation_checkpoint.mode != "full":
        advice.append("--activation_checkpoint.mode full")
    if config.parallelism.fsdp_reshard_after_forward == "never":
        advice.append("--parallelism.fsdp_reshard_after_forward default")
    if not (config.compile.enable and "loss" in config.compile.components):
        advice.append("--compile.enable --compile.components model,loss")
    if training.local_batch_size > 1:
        advice.append(f"--training.local_batch_size {training.local_batch_size // 2}")
    return [*advice, f"--training.seq_len {training.seq_len // 2}", "more --gpus"]
