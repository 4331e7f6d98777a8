"""Checks on a config's values, in place of the assertions and KeyErrors that they would meet."""

import importlib
import math
from collections.abc import Collection
from operator import attrgetter
from types import ModuleType

import torch
from torchtitan.config import JobConfig
from torchtitan.hf_datasets.text_datasets import DATASETS
from torchtitan.protocols import model_converter, train_spec

from titan_mxfp8.errors import UsageError, suggest
from titan_mxfp8.hosts.titan import corpus, stock_mx
from titan_mxfp8.hosts.titan.checkpoints import check_settings
from titan_mxfp8.hosts.titan.converter import refuse_deepep
from titan_mxfp8.hosts.titan.flavors import FLAVORS
from titan_mxfp8.hosts.titan.model_args import flavor_of
from titan_mxfp8.hosts.titan.schedules import check_schedule

_EP_NEEDS_FSDP = ("deepseek_v3", "gpt_oss", "llama4")
_DEGREES = {
    "data_parallel_replicate_degree",
    "context_parallel_degree",
    "tensor_parallel_degree",
    "pipeline_parallel_degree",
}
_POSITIVE = (
    "training.steps",
    "training.seq_len",
    "training.local_batch_size",
    "training.gc_freq",
    "training.max_norm",
    "validation.seq_len",
    "validation.local_batch_size",
    "validation.freq",
    "metrics.log_freq",
    "checkpoint.interval",
    "parallelism.pipeline_parallel_microbatch_size",
    "parallelism.pipeline_parallel_layers_per_stage",
    "parallelism.expert_parallel_degree",
    "parallelism.expert_tensor_parallel_degree",
    *(f"parallelism.{name}" for name in sorted(_DEGREES)),
)
_POSITIVE_OR_AUTOMATIC = ("training.global_batch_size", "parallelism.data_parallel_shard_degree")
_NOT_NEGATIVE = ("optimizer.lr", "optimizer.weight_decay", "lr_scheduler.warmup_steps")
_FRACTIONS = ("lr_scheduler.decay_ratio", "lr_scheduler.min_lr_factor")


def check_values(config: JobConfig) -> None:
    """Refuse numbers out of range, and names that nothing has registered."""
    _check_numbers(config)
    _check_names(config)
    flavor_of(config)
    _check_combinations(config)
    check_schedule(config)
    _check_validation(config)
    check_settings(config)
    # Before the model is built, which imports DeepEP and would ask the user to install it.
    converters = config.model.converters
    if stock_mx.EXPERTS in converters or ("mxfp8" in converters and config.mxfp8.experts):
        refuse_deepep(config)


def _check_numbers(config: JobConfig) -> None:
    for keys, rule, holds in (
        (_POSITIVE, "above 0", lambda value: value > 0),
        (_POSITIVE_OR_AUTOMATIC, "above 0, or -1", lambda value: value > 0 or value == -1),
        (_NOT_NEGATIVE, "finite and 0 or more", lambda value: 0 <= value < math.inf),
        (_FRACTIONS, "from 0 to 1", lambda value: 0 <= value <= 1),
    ):
        for key in keys:
            if (value := attrgetter(key)(config)) is not None and not holds(value):
                raise UsageError(f"{key} is {value}, but must be {rule}.")


def _check_combinations(config: JobConfig) -> None:
    degrees, profiling = config.parallelism, config.profiling
    # Beyond its end the schedule rises again, or turns negative.
    if (total := config.lr_scheduler.total_steps) is not None and total < config.training.steps:
        raise UsageError(
            f"lr_scheduler.total_steps is {total}, but must be at least training.steps, "
            f"{config.training.steps}."
        )
    spec = train_spec.get_train_spec(config.model.name)
    if degrees.pipeline_parallel_degree > 1 and not spec.pipelining_fn:
        raise UsageError(
            f"TorchTitan cannot pipeline {config.model.name}. Set "
            "parallelism.pipeline_parallel_degree = 1."
        )
    compiles = config.compile.enable and "model" in config.compile.components
    if degrees.enable_async_tensor_parallel and degrees.tensor_parallel_degree > 1 and not compiles:
        raise UsageError(
            'parallelism.enable_async_tensor_parallel needs compile.enable, with "model" in '
            "compile.components."
        )
    cycle = profiling.profiler_warmup + profiling.profiler_active
    if profiling.enable_profiling and profiling.profile_freq < cycle:
        raise UsageError(
            f"profiling.profile_freq is {profiling.profile_freq}, but must be at least "
            f"profiler_warmup + profiler_active, {cycle}."
        )
    for key in ("profiling.enable_memory_snapshot", "training.enable_cpu_offload"):
        if attrgetter(key)(config) and not torch.accelerator.is_available():
            raise UsageError(f"{key} needs a GPU. Leave it out.")
    if config.comm.mode == "fake_backend" and degrees.expert_parallel_degree > 1:
        raise UsageError(
            'comm.mode = "fake_backend" moves no data, but expert parallelism needs the other '
            "ranks' token counts. To try this job on one device, use `titan-mxfp8 rehearse`."
        )


def _check_validation(config: JobConfig) -> None:
    validation, training, degrees = config.validation, config.training, config.parallelism
    if not validation.enable:
        return
    if validation.seq_len > training.seq_len:
        raise UsageError(
            f"validation.seq_len is {validation.seq_len}, but the model is built for "
            f"training.seq_len, {training.seq_len}. Lower it to that."
        )
    context = degrees.context_parallel_degree
    cut = degrees.tensor_parallel_degree * (2 * context if context > 1 else 1)
    if validation.seq_len % cut:
        raise UsageError(
            f"validation.seq_len is {validation.seq_len}, but must be a multiple of {cut}, the "
            "number of parts that tensor and context parallelism cut it into."
        )
    for key in ("seq_len", "local_batch_size") if degrees.pipeline_parallel_degree > 1 else ():
        if getattr(validation, key) != getattr(training, key):
            raise UsageError(
                f"validation.{key} is {getattr(validation, key)}, but a pipeline takes batches of "
                f"one shape. Set it to training.{key}, {getattr(training, key)}."
            )


def import_named(key: str, module: str) -> ModuleType:
    """The module that the config names under `key`."""
    if not all(part and "/" not in part for part in module.split(".")):
        raise UsageError(f'{key} is "{module}", but must be the name of a module, such as "a.b".')
    try:
        return importlib.import_module(module)
    except (ImportError, SyntaxError) as error:
        raise UsageError(f'{key} = "{module}" cannot be imported: {error}.') from error


def _check_names(config: JobConfig) -> None:
    if module := config.experimental.custom_import:  # it may register models, data and converters
        import_named("experimental.custom_import", module)
    try:
        spec = train_spec.get_train_spec(config.model.name)
    except ValueError as error:
        advice = suggest(config.model.name, train_spec._extra_train_specs)
        raise UsageError(f'model.name: "{config.model.name}" is unknown. {advice}') from error
    _check_choice("model.flavor", config.model.flavor, spec.model_args)
    for name in config.model.converters:
        _check_choice("model.converters", name, model_converter._registry_model_converter_cls)
    if not (option := config.activation_checkpoint.selective_ac_option).isdigit():
        _check_choice("activation_checkpoint.selective_ac_option", option, ["op", "1", "2"])
    check = config.activation_checkpoint.determinism_check
    _check_choice("activation_checkpoint.determinism_check", check, ["default", "none"])
    if balancer := config.parallelism.context_parallel_load_balancer:
        _check_choice("parallelism.context_parallel_load_balancer", balancer, ["headtail", "ptrr"])
    if config.compile.enable:
        backends = torch.compiler.list_backends(exclude_tags=())
        _check_choice("compile.backend", config.compile.backend, backends)
    if config.model.name in FLAVORS:  # other TrainSpecs bring choices of their own
        for component in config.compile.components:
            _check_choice("compile.components", component, ["model", "loss"])
        datasets = [*corpus.NAMES, *DATASETS]
        _check_choice("training.dataset", config.training.dataset.lower(), datasets)
        _check_choice("validation.dataset", config.validation.dataset.lower(), datasets)
        _check_choice("optimizer.name", config.optimizer.name, ["Adam", "AdamW"])


def _check_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UsageError(f'{key}: "{value}" is unknown. {suggest(value, choices)}')


def check_world(config: JobConfig, world_size: int, flag: str = "--nproc") -> None:
    """Refuse parallel degrees and batch sizes that do not fit the number of ranks."""
    source, degrees, training = config.job.config_file, config.parallelism, config.training
    shard = degrees.data_parallel_shard_degree
    dense = max(shard, 1) * math.prod(getattr(degrees, name) for name in _DEGREES)
    sparse = degrees.data_parallel_replicate_degree * degrees.pipeline_parallel_degree
    if degrees.expert_parallel_degree > 1:
        if degrees.expert_tensor_parallel_degree not in (1, degrees.tensor_parallel_degree):
            raise UsageError(
                f"{source}: parallelism.expert_tensor_parallel_degree is "
                f"{degrees.expert_tensor_parallel_degree}, but must be 1 or the tensor parallel "
                f"degree, {degrees.tensor_parallel_degree}."
            )
        sparse *= degrees.expert_parallel_degree * degrees.expert_tensor_parallel_degree
    needed = math.lcm(dense, sparse)
    if world_size % needed or (shard > 0 and world_size != dense):
        count = f"{dense}" if shard > 0 and needed == dense else f"a multiple of {needed}"
        raise UsageError(
            f"{source}: the degrees in [parallelism] need {count} ranks, but the job has "
            f"{world_size}. Change {flag} or the degrees."
        )

    fsdp = world_size * max(shard, 1) * degrees.context_parallel_degree // dense
    if degrees.expert_parallel_degree > 1 and fsdp == 1 and config.model.name in _EP_NEEDS_FSDP:
        raise UsageError(
            f"{source}: with expert parallelism, TorchTitan needs at least two FSDP ranks for "
            f"{config.model.name}, but the other degrees take all {world_size}. Raise {flag}, or "
            "lower parallelism.tensor_parallel_degree."
        )

    has_no_autocast = degrees.tensor_parallel_degree > 1 and fsdp == 1
    if has_no_autocast and config.model.name == "gpt_oss" and training.dtype != "bfloat16":
        raise UsageError(
            f"{source}: gpt_oss mixes bf16 and fp32 weights, so with tensor parallelism it needs "
            f'at least two FSDP ranks. Raise {flag}, or set training.dtype = "bfloat16".'
        )

    data_ranks = world_size * max(shard, 1) * degrees.data_parallel_replicate_degree // dense
    batch = training.local_batch_size * data_ranks
    if training.global_batch_size > 0 and training.global_batch_size % batch:
        raise UsageError(
            f"{source}: training.global_batch_size is {training.global_batch_size}, but must be a "
            f"multiple of {batch}: local_batch_size {training.local_batch_size} on each of "
            f"{data_ranks} data-parallel rank(s)."
        )
    if config.checkpoint.create_seed_checkpoint and (
        world_size > 1 or not config.checkpoint.enable
    ):
        raise UsageError(
            f"{source}: checkpoint.create_seed_checkpoint needs one rank and checkpoint.enable."
        )
