"""One export: which checkpoint, which weights in MXFP8, and a folder that appears whole."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.distributed.checkpoint import CheckpointException
from torchtitan.config import JobConfig
from torchtitan.distributed import ParallelDims
from torchtitan.protocols.model_converter import build_model_converters
from tqdm import tqdm

from titan_mxfp8.errors import UsageError
from titan_mxfp8.hosts.titan.hf.export import LOSES_THE_BIAS, Export, skeleton
from titan_mxfp8.hosts.titan.stock_mx import MXFP8_CONVERTERS
from titan_mxfp8.tools.locks import claim


def export(config: JobConfig, out: Path, format: str, step: int | None) -> str:
    """Returns a summary."""
    checkpoint = saves = Path(config.job.dump_folder, config.checkpoint.folder)
    try:
        files = Export(config, torch.bfloat16, _converted(config) if format == "mxfp8" else ())
        checkpoint = _find_checkpoint(saves, step, files)
        files.check(checkpoint)
        with _new_folder(out) as folder:
            for name in tqdm(files.shards, unit="shard", leave=False, disable=None):
                files.write_shard(checkpoint, name, folder)
            files.finish(folder)
    except UsageError:
        raise
    except (Exception, CheckpointException) as error:  # a damaged file can raise anything
        cause = error.failures[0][0] if isinstance(error, CheckpointException) else error
        raise UsageError(f"cannot export {checkpoint} to {out}: {cause!r}") from error
    size = sum(file.stat().st_size for file in out.iterdir())
    summary = (
        f"Wrote {checkpoint} to {out}: {files.description['model_type']}, {size / 1e6:,.1f} MB"
    )
    if any(".experts." in key for key in files.converted) and not any(
        ".experts." in key for key in files.in_fp8
    ):
        summary += (
            "\nTransformers reads no FP8 for these experts, so bf16 holds their MXFP8 values."
        )
    return summary


def _find_checkpoint(folder: Path, step: int | None, files: Export) -> Path:
    # As TorchTitan tells a whole checkpoint, in its own format or in Hugging Face's.
    marks = [*folder.glob("step-*/.metadata"), *folder.glob("step-*/model.safetensors.index.json")]
    numbers = {mark.parent.name.removeprefix("step-") for mark in marks}
    steps = sorted(map(int, filter(str.isdecimal, numbers)))
    if not steps:
        raise UsageError(
            f"{folder} holds no whole checkpoint. Train with checkpoint.enable = true, and give "
            "export the same job.dump_folder." + f" {LOSES_THE_BIAS}." * files.would_lose_the_bias
        )
    if step is not None and step not in steps:
        raise UsageError(f"--step is {step}, but {folder} has: {', '.join(map(str, steps))}.")
    checkpoint = folder / f"step-{steps[-1] if step is None else step}"
    if not (checkpoint / ".metadata").exists():
        raise UsageError(
            f"{checkpoint} holds only safetensors, but export reads TorchTitan's format. Give "
            "another --step."
        )
    return checkpoint


def _converted(config: JobConfig) -> list[str]:
    """The weights that the job's converter casts on a GPU, or that `[mxfp8]` would."""
    names = [name for name in config.model.converters if name in MXFP8_CONVERTERS] or ["mxfp8"]
    config = replace(config, model=replace(config.model, converters=names))
    degrees = config.parallelism  # a linear that they cut too small is not converted
    tp, ep = degrees.tensor_parallel_degree, degrees.expert_parallel_degree
    dims = ParallelDims(1, ep, 1, tp, 1, ep, degrees.expert_tensor_parallel_degree, tp * ep)
    model = skeleton(config)
    stock = {name: type(module) for name, module in model.named_modules()}
    logging.disable(logging.WARNING)  # of the backend's speed, which is nothing to an export
    try:
        build_model_converters(config, dims).convert(model)
    finally:
        logging.disable(logging.NOTSET)
    # This machine may have only the reference backend, which also takes the small linears.
    keeps_small = config.mxfp8.small_linears or config.mxfp8.backend == "reference"
    return [
        key
        for name, module in model.named_modules()
        if type(module) is not stock[name]
        and (isinstance(module, nn.Linear) or name.endswith(".experts"))
        and (keeps_small or not getattr(module, "is_small", False))
        for key, _ in module.named_parameters(name)
        if not key.endswith("bias")
    ]


@contextlib.contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """Gives a folder that becomes `out` if the block ends with no error."""
    out = out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists and is no empty folder. Give another --out.")
    if out.is_mount() or out == Path.cwd():
        raise UsageError(f"{out} is in use and cannot be replaced. Give --out a folder inside it.")
    scratch = out.with_name(f".{out.name}.partial")
    with claim(scratch / "lock", "Give another --out."):
        try:
            shutil.rmtree(scratch / "model", ignore_errors=True)  # of an export that was killed
            (scratch / "model").mkdir()
            yield scratch / "model"
            (scratch / "model").replace(out)
        finally:
            shutil.rmtree(scratch)
