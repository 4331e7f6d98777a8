"""Which runs a comparison needs, and the folder that each one has."""

import functools
import hashlib
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torchtitan.config import JobConfig

from titan_mxfp8 import resources
from titan_mxfp8.errors import UsageError
from titan_mxfp8.hosts.titan import corpus
from titan_mxfp8.hosts.titan.data import corpus_of, dataset_of
from titan_mxfp8.hosts.titan.stock_mx import MXFP8_CONVERTERS
from titan_mxfp8.tools.train.checks import check_world
from titan_mxfp8.tools.train.config import load_config

from .runs import BASELINE, CONTROL
from .store import RunFolder, Spec

NUDGE = 1.0001  # the control's learning rate, over the baseline's

# What an arm may not change, or its runs would not be pairs of the baseline's.
_PAIRED = re.compile(
    r"(training|validation|data|model_args|debug|checkpoint|job)\.|model\.(?!converters)"
    r"|parallelism\.(tensor|context|pipeline)_parallel_degree"  # these change the batch
)


@dataclass
class Plan:
    folders: dict[str, list[RunFolder]]  # by arm, one for each seed
    out: Path
    steps: int
    setup: dict[str, Any]


def make_plan(
    source: str, overrides: list[str], arms: list[str], seeds: int, nproc: int, out: Path | None
) -> Plan:
    config = load_config(source, overrides)
    shared = [*overrides, *_held_out(config), *_no_checkpoints()]
    converters = config.model.converters
    if not set(converters) & set(MXFP8_CONVERTERS):
        shared.append(f"--model.converters={','.join([*converters, 'mxfp8'])}")
    options = {BASELINE: [], CONTROL: [f"--optimizer.lr={config.optimizer.lr * NUDGE!r}"]}
    options |= {"mxfp8": []} | {arm: arm_options(arm) for arm in arms}

    for words in options.values():
        _check(load_config(source, [*shared, *words]), nproc)

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    setup: dict[str, Any] = {"device": device, "ranks": nproc}
    setup |= {name: version(name) for name in ("torch", "torchtitan")}
    inputs = hashlib.sha256(json.dumps(setup).encode())
    for chunk in _inputs(load_config(source, shared)):
        inputs.update(hashlib.sha256(chunk).digest())

    path, first_seed = resources.find_config(source), config.debug.seed or 0
    toml = path.read_text(encoding="utf-8-sig")
    out = out or Path(config.job.dump_folder, "compare")
    folders: dict[str, list[RunFolder]] = {}
    owners: dict[Path, str] = {}
    for name, words in options.items():
        for seed in range(first_seed, first_seed + seeds):
            own, bf16 = [*shared, *words, f"--debug.seed={seed}"], name in (BASELINE, CONTROL)
            checks_layers = not bf16 and seed == first_seed
            digest = inputs.copy()
            digest.update(_identity(load_config(source, own, bf16=bf16), bf16, checks_layers))
            slug = re.sub(r"[^A-Za-z0-9]+", "-", name)[:40].strip("-")
            folder = out / "runs" / f"{slug}-seed{seed}-{digest.hexdigest()[:16]}"
            if (twin := owners.setdefault(folder, name)) != name:
                raise UsageError(f'the arms "{twin}" and "{name}" are the same. Leave one out.')
            spec = Spec(name, seed, str(path), toml, own, bf16, checks_layers)
            folders.setdefault(name, []).append(RunFolder(folder, spec))
    return Plan(folders, out, config.training.steps, setup)


def arm_options(arm: str) -> list[str]:
    """`'linears = true exclude=a,b'` as overrides. A key with no section is one of [mxfp8]."""
    before, *pairs = re.split(r"(?:^|[\s,;]+)([\w.]+)\s*=", arm.strip())
    if before or not pairs:
        raise UsageError(f'--arm is "{arm}", but must set options, as in --arm linears=true.')
    words = []
    for name, value in zip(pairs[::2], pairs[1::2], strict=True):
        key = name if "." in name else f"mxfp8.{name}"
        if _PAIRED.match(key):
            raise UsageError(
                f"--arm sets {key}, but all arms must share their model, data and seeds. "
                f"Set it for all of them with --{key}."
            )
        words.append(f"--{key}=" + value.strip().replace("'", '"').strip('"'))
    return words


def _check(config: JobConfig, nproc: int) -> None:
    check_world(config, nproc)
    name, path = dataset_of(config, "training")
    if name not in corpus.NAMES and (name, path) == dataset_of(config, "validation"):
        raise UsageError(
            f'training and validation both read "{config.training.dataset}", so no text is held '
            "out. Give validation.dataset other text."
        )
    options = config.checkpoint
    resumes = options.initial_load_path and not options.initial_load_model_only
    if name not in corpus.NAMES and resumes and "dataloader" not in options.exclude_from_loading:
        raise UsageError(
            f'every seed would go on from the checkpoint\'s place in "{name}", and so be the same '
            "run. Add --checkpoint.exclude_from_loading dataloader, and each gets its own order."
        )


def _held_out(config: JobConfig) -> list[str]:
    """Switch validation on. What the config leaves at its default then follows the training."""
    training, validation = config.training, config.validation
    values: dict[str, object] = {}
    if training.dataset.lower() in corpus.NAMES:
        values["dataset"] = training.dataset
    if not validation.enable:
        values |= {"seq_len": training.seq_len, "local_batch_size": training.local_batch_size}
        values |= {"steps": 32, "freq": max(training.steps // 8, 1)}
    default = type(validation)()
    unset = [key for key in values if getattr(validation, key) == getattr(default, key)]
    return ["--validation.enable=true", *(f"--validation.{key}={values[key]}" for key in unset)]


def _no_checkpoints() -> list[str]:
    """A run may start from `initial_load_path`, but saves nothing and resumes nothing."""
    words = ("load_only=true", "folder=checkpoint", "create_seed_checkpoint=false", "load_step=-1")
    return [f"--checkpoint.{word}" for word in words]


def _identity(config: JobConfig, bf16: bool, checks_layers: bool) -> bytes:
    """The settings that can change a run's result, and the user's modules that they name."""
    settings = config.to_dict()
    job = settings.pop("job")
    if bf16:
        del settings["mxfp8"]
    names = (job["custom_config_module"], config.experimental.custom_import)
    files = [getattr(sys.modules.get(name), "__file__", None) for name in names]
    code = b"".join(Path(file).read_bytes() for file in files if file)
    return json.dumps([settings, checks_layers], sort_keys=True, default=str).encode() + code


@functools.cache
def _our_code() -> bytes:
    files = [*Path(__file__).parents[2].rglob("*.py"), *resources.folder("kernels").glob("*.cu*")]
    return b"".join(file.read_bytes() for file in sorted(files))


def _inputs(config: JobConfig) -> Iterator[bytes]:
    """What else a result depends on: our code, the text, the tokenizer, the initial checkpoint."""
    yield _our_code()
    paths = [config.model.hf_assets_path, config.checkpoint.initial_load_path]
    sections = {dataset_of(config, section): section for section in ("training", "validation")}
    for (name, source), section in sections.items():
        if name in corpus.NAMES:
            yield corpus_of(config, section).fingerprint()
        else:
            paths.append(source)
    for path in map(Path, filter(None, paths)):  # these may be too large to read
        for file in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
            yield f"{file.name!a} {file.stat().st_size} {file.stat().st_mtime_ns}".encode()
