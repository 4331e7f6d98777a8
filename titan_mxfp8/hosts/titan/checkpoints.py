"""TorchTitan's checkpointer, made to start from what the config asks for or else to refuse."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.optim.lr_scheduler import LambdaLR
from torchtitan.components.checkpoint import (
    DATALOADER,
    LR_SCHEDULER,
    MODEL,
    TRAIN_STATE,
    CheckpointManager,
)
from torchtitan.config import JobConfig
from torchtitan.tools.logging import logger
from torchtitan.train import Trainer

from titan_mxfp8.errors import DivergedError, UsageError, suggest
from titan_mxfp8.hosts.titan.data import TokenLoader
from titan_mxfp8.hosts.titan.hf import last_save

# Our part of a full checkpoint: its version, the weights that its run started from, and the data
# that its position counts. Version 1 is a checkpoint without it.
RECORD, VERSION = "titan_mxfp8", 2
_NEEDS = {"initial_load_path": "enable", "initial_load_in_hf": "enable", "load_step": "enable"}
_NEEDS_IF_ENABLED = {
    "initial_load_in_hf": "initial_load_model_only",
    "initial_load_in_hf_quantized": "initial_load_in_hf",
    "last_save_in_hf": "last_save_model_only",
}
# What published checkpoints hold beside the text model's weights.
_NO_WEIGHT = re.compile(r"_scale(s|_inv)$|inv_freq$|^vision_model\.|^multi_modal_projector\.")
_HYPERPARAMETERS = ("initial_lr", "betas", "eps", "weight_decay")
_NEW_RUN = "For a new run, give job.dump_folder another folder."


def check_settings(config: JobConfig) -> None:
    """Refuse what TorchTitan would ignore, or notice only after the last step."""
    options = config.checkpoint
    for key, other in (_NEEDS_IF_ENABLED if options.enable else _NEEDS).items():
        value = getattr(options, key)
        if (value != -1 if key == "load_step" else value) and not getattr(options, other):
            raise UsageError(f"checkpoint.{key} needs checkpoint.{other} = true.")
    if options.create_seed_checkpoint:
        rule = "checkpoint.create_seed_checkpoint saves random weights"
        if options.initial_load_path or options.initial_load_in_hf:
            raise UsageError(f"{rule}, so leave out checkpoint.initial_load_*.")
        if options.load_only:
            raise UsageError(f"{rule}, but checkpoint.load_only saves nothing. Leave one out.")


class Checkpointer(CheckpointManager):
    """A trainer's own checkpointer becomes one in place, so it has no constructor."""

    @classmethod
    def install(cls, trainer: Trainer) -> None:
        config, loader = trainer.job_config, trainer.dataloader
        start = config.checkpoint.initial_load_path
        if config.checkpoint.initial_load_in_hf:
            start = start or config.model.hf_assets_path
        trainer.checkpointer.__class__ = cls
        trainer.checkpointer.export = last_save.planned(config)
        if trainer.checkpointer.export:  # it starts from a checkpoint in TorchTitan's format
            trainer.checkpointer.last_save_in_hf = False
        trainer.checkpointer.states[RECORD] = {
            "version": VERSION,
            "start": os.path.abspath(start) if start else "",
            "data": str(loader) if isinstance(loader, TokenLoader) else config.training.dataset,
        }

    @property
    def _trainer(self) -> Trainer:
        return self.states[TRAIN_STATE]

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        if not self.enable:
            return False
        start = self.states[RECORD]["start"]
        if step != -1 and not Path(self._create_checkpoint_id(step), ".metadata").is_file():
            raise UsageError(
                f"checkpoint.load_step is {step}, but {self.folder} has no whole checkpoint of "
                "that step. Give another, or -1 for the latest."
            )
        # Not whether the folder exists, as TorchTitan asks: a first save may have been cut short.
        latest = self._find_load_step()
        step = latest if step == -1 else step
        if step < latest and not self.load_only:  # a restart or an export would take the old run
            raise UsageError(
                f"checkpoint.load_step is {step}, but {self.folder} goes on to step {latest}, and "
                "would mix two runs. Move the later step-N folders out of it, or set "
                "checkpoint.load_only = true."
            )
        if step > 0:
            if TRAIN_STATE not in self.exclude_from_loading:
                self._refuse_if_finished(self._create_checkpoint_id(step), step)
            self._load_run(self._create_checkpoint_id(step), continues_folder=True)
        elif step == 0:
            self._refuse_other_start("its seed checkpoint")
            self._load_weights(self._create_checkpoint_id(0), from_hf=False)
        elif start and self.initial_load_model_only:
            self._load_weights(start, self.initial_load_in_hf)
        elif start:
            self._load_run(start, continues_folder=False)
            self._refuse_if_finished(start, self._trainer.step)
        return step != -1 or bool(start)

    @torch.no_grad()
    def save(self, curr_step: int, last_step: bool = False) -> None:
        if not self._should_save(curr_step, last_step):
            return
        if not self._weights_are_finite():
            self.stop_diverged(curr_step)
        with _explained(self._create_checkpoint_id(curr_step), "saved"):
            super().save(curr_step, last_step)
            if last_step and self.export:
                last_save.write(self.export, Path(self._create_checkpoint_id(curr_step)))

    def stop_diverged(self, step: int) -> None:
        """Called on every rank."""
        kept = "No checkpoint was saved."
        if self.enable:
            self._async_wait()
        dist.barrier()  # so that the rank that logs has done so
        if self.enable and (last := self._find_load_step()) != -1:
            kept = f"The last good checkpoint is {self._create_checkpoint_id(last)}."
        raise DivergedError(f"the run has NaN or Inf at step {step}, and was stopped. {kept}")

    def _weights_are_finite(self) -> bool:
        weights = [weight for part in self._trainer.model_parts for weight in part.parameters()]
        shards = [getattr(weight, "_local_tensor", weight) for weight in weights]
        finite = torch.stack([shard.sum(dtype=torch.float32) for shard in shards]).isfinite().all()
        finite = finite.int().to(self._trainer.device)
        if dist.get_world_size() > 1:
            dist.all_reduce(finite, dist.ReduceOp.MIN)
        return bool(finite)

    def _refuse_if_finished(self, path: str, step: int) -> None:
        if step < (steps := self._trainer.job_config.training.steps):
            return
        with _explained(path, "loaded"):
            can_go_on = TRAIN_STATE in _parts(_contents_if_any(path))
        advice = (
            "To go on, raise training.steps."
            if can_go_on
            else "It holds only weights, from which checkpoint.initial_load_path starts a run."
        )
        raise UsageError(
            f"the run in {path} is finished: it is at step {step}, and training.steps is "
            f"{steps}. {advice} {_NEW_RUN}"
        )

    def _refuse_other_start(self, recorded: str) -> None:
        if (start := self.states[RECORD]["start"]) not in ("", recorded):
            raise UsageError(
                f"{self.folder} holds a run that started from {recorded or 'random weights'}, not "
                f"from {start}. To resume it, leave out checkpoint.initial_load_*. {_NEW_RUN}"
            )

    def _load_weights(self, path: str, from_hf: bool) -> None:
        weights = self.states[MODEL].state_dict()
        quantized = from_hf and self.initial_load_in_hf_quantized
        if not any(Path(path).glob("*.safetensors" if from_hf else ".metadata")):
            raise _no_checkpoint(path, from_hf)
        with _explained(path, "loaded"):
            if from_hf:
                if self.sd_adapter is None:
                    raise UsageError("this model has no Hugging Face format.")
                reader = self.sd_adapter.get_hf_storage_reader(path, quantized)
                saved = self._hf_weights(reader.read_metadata().state_dict_metadata)
                _check_fit(path, saved, self.sd_adapter.to_hf(weights))
            else:
                _check_fit(path, self._dcp_weights(_contents(path)), weights)
            logger.info(f"Loading the weights from {path}.")
            self.dcp_load(weights, path, from_hf, quantized)

    def _load_run(self, path: str, continues_folder: bool) -> None:
        """The weights, and the state of the optimizer, the schedule and the data."""
        if unknown := set(self.exclude_from_loading) - set(self.states):
            advice = suggest(min(unknown), self.states.keys() - {RECORD})
            raise UsageError(f'checkpoint.exclude_from_loading has "{min(unknown)}". {advice}')
        if not continues_folder and not Path(path, ".metadata").is_file():
            raise _no_checkpoint(path, from_hf=False)
        left_out = {RECORD, *self.exclude_from_loading}
        with _explained(path, "loaded"):
            parts = _parts(saved := _contents_if_any(path))
            if TRAIN_STATE not in parts and (self.states.keys() - left_out - {MODEL} or not saved):
                raise UsageError(
                    f"{path} holds only weights, so its run cannot go on. Start a new one from "
                    f'them with checkpoint.initial_load_path = "{path}" and another '
                    "job.dump_folder, or move it away to resume from the checkpoint before it. "
                    "With checkpoint.last_save_model_only = false, a finished run can go on."
                )
            if MODEL not in left_out:
                _check_fit(path, self._dcp_weights(saved), self.states[MODEL].state_dict())

            own = self.states[RECORD]
            if RECORD in parts:
                record = _read_record(path)
                same_data = record["data"] == own["data"]
                if continues_folder:
                    self._refuse_other_start(record["start"])
                    own["start"] = record["start"]
            else:
                is_ours = isinstance(self.states[DATALOADER], TokenLoader)
                same_data = is_ours == (f"{DATALOADER}.position" in saved)
            if not same_data:
                logger.warning(f"{path} was trained on other data: ours starts at its beginning.")
                left_out.add(DATALOADER)

            logger.info(f"Loading the checkpoint from {path}.")
            states = {name: state for name, state in self.states.items() if name not in left_out}
            with self._keeping_hyperparameters():
                self.dcp_load(self._flattened_model_states_sd(states), path, False, False)

    def _dcp_weights(self, saved: dict[str, Any]) -> dict[str, Any]:
        others = self.states.keys() - {MODEL}
        return {key: value for key, value in saved.items() if key.partition(".")[0] not in others}

    def _hf_weights(self, saved: dict[str, Any]) -> dict[str, Any]:
        # DeepSeek-V3's layers for multi-token prediction, and the copy of a tied embedding.
        spare = [key.removesuffix("eh_proj.weight") for key in saved if "eh_proj." in key]
        if getattr(self._trainer.model_args, "enable_weight_tying", False):
            spare.append("lm_head.")
        return {
            key: value
            for key, value in saved.items()
            if not (_NO_WEIGHT.search(key) or key.startswith(tuple(spare)))
        }

    @contextlib.contextmanager
    def _keeping_hyperparameters(self) -> Iterator[None]:
        """A checkpoint brings its own learning rate, which would overrule the config's."""
        schedulers = [s for s in self.states[LR_SCHEDULER] if isinstance(s, LambdaLR)]
        asked = [[dict(group) for group in s.optimizer.param_groups] for s in schedulers]
        yield
        for scheduler, groups in zip(schedulers, asked, strict=True):
            scheduler.base_lrs = [group["initial_lr"] for group in groups]
            scheduler._last_lr = rates = [
                rate * factor(scheduler.last_epoch)
                for rate, factor in zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
            ]
            for group, old, lr in zip(scheduler.optimizer.param_groups, groups, rates, strict=True):
                group.update({key: old[key] for key in _HYPERPARAMETERS if key in old}, lr=lr)


def _contents(path: str) -> dict[str, Any]:
    return dcp.FileSystemReader(path).read_metadata().state_dict_metadata


def _contents_if_any(path: str) -> dict[str, Any]:
    """Hugging Face's format has none."""
    return _contents(path) if Path(path, ".metadata").is_file() else {}


def _parts(contents: dict[str, Any]) -> set[str]:
    return {key.partition(".")[0] for key in contents}


def _read_record(path: str) -> dict[str, Any]:
    def read(*keys: str) -> dict[str, Any]:
        state = {RECORD: dict.fromkeys(keys, "")}
        dcp.load(state, checkpoint_id=path)
        return state[RECORD]

    if (version := read("version")["version"]) != VERSION:
        raise UsageError(
            f"{path} is a checkpoint of version {version}, but this release reads up to "
            f"{VERSION}. Upgrade titan-mxfp8."
        )
    return read("start", "data")


def _no_checkpoint(path: str, from_hf: bool) -> UsageError:
    return UsageError(
        f"{path} holds no checkpoint in {'Hugging Face' if from_hf else 'TorchTitan'}'s format. "
        "Give checkpoint.initial_load_path a whole step-N folder, or a folder of .safetensors "
        "files together with checkpoint.initial_load_in_hf = true."
    )


def _check_fit(path: str, saved: dict[str, Any], weights: dict[str, Any]) -> None:
    """Loading alone would skip the weights for which the model has no place."""
    of_ranks: list[Any] = [None] * dist.get_world_size()  # each has some layers and experts
    own = {key: list(value.shape) for key, value in weights.items() if not _NO_WEIGHT.search(key)}
    dist.all_gather_object(of_ranks, own)
    wanted = {key: shape for shapes in of_ranks for key, shape in shapes.items()}
    faults = [
        f"its {key} is {list(saved[key].size)}, but the model's is {shape}"
        for key, shape in wanted.items()
        if key in saved and list(saved[key].size) != shape
    ][:1]
    lacking, spare = wanted.keys() - saved.keys(), saved.keys() - wanted.keys()
    for fault, keys in (("it lacks", lacking), ("the model has no place for", spare)):
        if keys:
            more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            faults.append(f"{fault} {min(keys)}{more}")
    if faults:
        raise UsageError(
            f"the checkpoint {path} does not fit the model: {'; '.join(faults)}. Make "
            f"model.flavor and [model_args] match it. {_NEW_RUN}"
        )


@contextlib.contextmanager
def _explained(path: str, verb: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, MemoryError, torch.OutOfMemoryError):
        raise
    except (Exception, dcp.CheckpointException) as error:  # a damaged file can raise anything
        cause: BaseException = error
        if isinstance(error, dcp.CheckpointException):
            cause = next(iter(error.failures.values()))[0]
        raise UsageError(f"the checkpoint {path} cannot be {verb}: {cause!r}") from error
