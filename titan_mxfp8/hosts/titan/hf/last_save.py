"""`checkpoint.last_save_in_hf`: the last checkpoint is saved as usual, and exported in place."""

from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException
from torchtitan.config import TORCH_DTYPE_MAP, JobConfig

from titan_mxfp8.errors import UsageError
from titan_mxfp8.hosts.titan.hf.adapters import ADAPTERS
from titan_mxfp8.hosts.titan.hf.export import LOSES_THE_BIAS, Export


def planned(config: JobConfig) -> Export | None:
    """The export that the job ends with, if any. One that would lose weights is refused."""
    options = config.checkpoint
    saves = options.enable and options.last_save_in_hf and not options.load_only
    if not saves or config.model.name not in ADAPTERS:
        return None
    export = Export(config, TORCH_DTYPE_MAP[options.export_dtype])
    if export.would_lose_the_bias:
        raise UsageError(f"{LOSES_THE_BIAS}, or without checkpoint.last_save_in_hf.")
    return export


def write(export: Export, checkpoint: Path) -> None:
    """All ranks call it, and share the shards out."""
    # A rank with no shard may wait for longer than the trainer's groups allow.
    group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    failure = None
    try:
        export.check(checkpoint)
        for name in list(export.shards)[dist.get_rank() :: dist.get_world_size()]:
            export.write_shard(checkpoint, name, checkpoint)
    except (
        Exception,
        CheckpointException,
    ) as error:  # whatever it is, the other ranks must hear of it
        failure = repr(error)
    failures: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(failures, failure, group)
    if failure := next(filter(None, failures), None):
        raise UsageError(f"{checkpoint} is saved, but its export failed: {failure}")
    if dist.get_rank() == 0:
        export.finish(checkpoint)
    dist.barrier(group)
