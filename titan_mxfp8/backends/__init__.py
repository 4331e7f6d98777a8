"""Chooses the implementation of interface.py that serves a device."""

from functools import cache
from importlib import import_module

import torch

from .interface import Backend

CHOICES = ("auto", "reference")


def backend_name(device: torch.device, choice: str = "auto") -> str:
    """The backend that `choice` means on this device."""
    if choice not in CHOICES:
        raise ValueError(f"backend must be one of {CHOICES}, but it is {choice!r}")
    if choice == "auto" and device.type == "cuda" and torch.version.cuda:
        return "hopper" if torch.cuda.get_device_capability(device) == (9, 0) else "reference"
    return "reference"


@cache
def select(device: torch.device, choice: str = "auto") -> Backend:
    return import_module(f"{__name__}.{backend_name(device, choice)}")
