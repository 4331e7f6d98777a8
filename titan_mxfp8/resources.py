"""Finds the folders that ship beside the Python code."""

from pathlib import Path
from typing import Literal


def folder(name: Literal["kernels", "train_configs"]) -> Path:
    """The folder inside an installed wheel, or at the root of a checkout."""
    package = Path(__file__).resolve().parent
    shipped = package / f"_{name}"
    return shipped if shipped.is_dir() else package.parent / name
