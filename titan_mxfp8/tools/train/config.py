"""Read a TOML file and command-line overrides into TorchTitan's `JobConfig`.

TorchTitan's own reader checks no value: it takes "false" for true.
"""

import ast
import dataclasses
import typing
from collections.abc import Container, Sequence
from pathlib import Path
from types import NoneType
from typing import Any

import tomli
from torchtitan.config import ConfigManager, JobConfig

from titan_mxfp8.errors import UsageError, suggest
from titan_mxfp8.hosts.titan.schema import describe, edited, fields, fits
from titan_mxfp8.hosts.titan.stock_mx import MXFP8_CONVERTERS
from titan_mxfp8.resources import find_config
from titan_mxfp8.tools.train.checks import check_values, import_named

PLUGIN = "titan_mxfp8.job_config"
_SAVE_MEMORY = (
    "activation_checkpoint.mode",
    "activation_checkpoint.selective_ac_option",
    "parallelism.fsdp_reshard_after_forward",
)
_OPEN = dict[str, Any]  # a section whose keys are known only later, as those of [model_args]


def load_config(
    source: str | Path, overrides: Sequence[str] = (), *, bf16: bool = False
) -> JobConfig:
    """The checked config of a run, or a `UsageError`.

    Args:
        source: a TOML file, or the name of a shipped one, such as "demo".
        overrides: words of a command line: `["--training.steps", "5"]`.
        bf16: leave the MXFP8 converter out, and apply the file's `[bf16]` section.
    """
    path = find_config(source)
    try:
        table = tomli.loads(path.read_text(encoding="utf-8-sig"))
    except (tomli.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not valid TOML in UTF-8: {error}.") from error
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error
    if not table:
        raise UsageError(f"{path} is empty. Start from a copy of {find_config('demo')}.")

    options = _split_options(overrides)
    try:
        schema = _schema(options.get("job.custom_config_module") or _custom_module(table))
        for key, text in options.items():
            _override(schema, table, key, text)
        config = edited(schema(), table)
        in_bf16 = _with_bf16_section(config, options)  # a wrong key shows in either arm
        if bf16:
            config = in_bf16
            config.model.converters = [
                name for name in config.model.converters if name not in MXFP8_CONVERTERS
            ]
        check_values(config)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    config.job.config_file = str(path)
    config.job.custom_config_module = config.job.custom_config_module or PLUGIN
    config.model.hf_assets_path = config.model.tokenizer_path or config.model.hf_assets_path
    return config


def _with_bf16_section(config: JobConfig, given: Container[str]) -> JobConfig:
    """The command line has the last word."""
    table: dict[str, dict[str, Any]] = {}
    for section, values in config.bf16.items():
        for name in values if isinstance(values, dict) else [""]:
            if (key := f"{section}.{name}".rstrip(".")) not in _SAVE_MEMORY:
                raise UsageError(
                    f"bf16.{key} cannot be set, since both arms must compute the same. [bf16] "
                    f"takes {', '.join(_SAVE_MEMORY)}."
                )
            if key not in given:
                table.setdefault(section, {})[name] = values[name]
    return edited(config, table, "bf16.")


def _custom_module(table: dict[str, Any]) -> str:
    job = table.get("job")
    return str(job.get("custom_config_module", "")) if isinstance(job, dict) else ""


def _schema(custom_module: str) -> type:
    """TorchTitan's sections, ours, and those of the user's own config module."""
    schema = JobConfig
    for name in dict.fromkeys([PLUGIN, custom_module or PLUGIN]):
        extension = getattr(import_named("job.custom_config_module", name), "JobConfig", None)
        if not dataclasses.is_dataclass(extension):
            raise UsageError(f'job.custom_config_module = "{name}" has no dataclass JobConfig.')
        schema = ConfigManager._merge_configs(schema, extension)
    return schema


def _split_options(words: Sequence[str]) -> dict[str, str | None]:
    """`--a.b 1 --c.d=2 --e.f` as `{"a.b": "1", "c.d": "2", "e.f": None}`."""
    options: dict[str, str | None] = {}
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            raise UsageError(
                f'unexpected argument "{word}". Give the config first, then --section.key value; '
                "write a list as a,b,c."
            )
        key, equals, text = word[2:].partition("=")
        follows = not equals and rest and not rest[0].startswith("--")
        options[key.replace("-", "_")] = text if equals else rest.pop(0) if follows else None
    return options


def _override(schema: Any, table: dict[str, Any], key: str, text: str | None) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if schema != _OPEN:
            hints = fields(schema)
            if not fields(schema := hints.get(section, NoneType)) and schema != _OPEN:
                choices = [name for name, hint in hints.items() if fields(hint) or hint == _OPEN]
                advice = suggest(section, choices) if choices else "Write --section.key."
                raise UsageError(f'--{key}: "{section}" is no section. {advice}')
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise UsageError(f'--{key}: "{section}" is {table!r}, but must be a [section].')
    if text is None and name.startswith("no_"):
        name, text = name.removeprefix("no_"), "false"
    hint = str if key.startswith("bf16.") else fields(schema).get(name)
    if text is None and hint not in (bool, None):
        raise UsageError(f"--{key} needs a value: {describe(hint)}.")
    table[name] = True if text is None else _parse(text, hint)


def _parse(text: str, hint: Any) -> Any:
    """A command-line word as a value of type `hint`, or unchanged for `edited` to refuse."""
    if text == "None" and fits(None, hint):
        return None
    if list[str] in (hint, *typing.get_args(hint)) and not text.startswith("["):
        return [item.strip() for item in text.split(",") if item.strip()]
    if hint is not None and fits(text, hint):
        return text
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    except (SyntaxError, ValueError):
        return text
