"""Refuses the settings that torch's pipeline schedules get wrong, in bf16 runs too."""

import re
from pathlib import Path

from torchtitan.config import JobConfig

from titan_mxfp8.errors import UsageError

_V_SHAPED = ("zbvzerobubble", "dualpipev")


def _splits_backward(config: JobConfig) -> bool:
    if (csv := Path(config.parallelism.pipeline_parallel_schedule_csv or "")).is_file():
        return bool(re.search(rb"\dW\d", csv.read_bytes()))  # a stage's weight pass
    name = config.parallelism.pipeline_parallel_schedule.lower()
    return name in (*_V_SHAPED, "interleavedzerobubble")


def check_schedule(config: JobConfig) -> None:
    parallelism, checkpointing = config.parallelism, config.activation_checkpoint
    if parallelism.pipeline_parallel_degree == 1:
        return
    if config.validation.enable and parallelism.pipeline_parallel_schedule.lower() in _V_SHAPED:
        raise UsageError(
            f"torch cannot validate under {parallelism.pipeline_parallel_schedule}. Turn "
            'validation.enable off, or use the schedule "InterleavedZeroBubble".'
        )
    if not _splits_backward(config):
        return
    # The stage asks for its shards' gradients, but the gathered weights were in the graph.
    if parallelism.fsdp_reshard_after_forward == "always":
        raise UsageError(
            "a pipeline schedule that splits the backward pass loses gradients with "
            'parallelism.fsdp_reshard_after_forward = "always". Use "default".'
        )
    if (checkpointing.mode, checkpointing.selective_ac_option) == ("selective", "op"):
        raise UsageError(
            "a pipeline schedule that splits the backward pass recomputes twice, which op-level "
            'checkpointing cannot. Set activation_checkpoint.mode = "full".'
        )
