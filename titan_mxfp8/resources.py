"""Finds the folders and configs that ship beside the Python code."""

from pathlib import Path
from typing import Literal

from titan_mxfp8.errors import UsageError


def folder(name: Literal["kernels", "train_configs"]) -> Path:
    """The folder inside an installed wheel, or at the root of a checkout."""
    package = Path(__file__).resolve().parent
    shipped = package / f"_{name}"
    return shipped if shipped.is_dir() else package.parent / name


def find_config(source: str | Path) -> Path:
    """The file `source`, or else the shipped config of that name."""
    if Path(source).is_file():
        return Path(source)
    shipped = {path.stem: path for path in folder("train_configs").glob("*.toml")}
    if str(source) not in shipped:
        raise UsageError(
            f"there is no config file {source}. Give the path of a TOML file, or the name of a "
            f"shipped config: {', '.join(sorted(shipped))}."
        )
    return shipped[str(source)]
