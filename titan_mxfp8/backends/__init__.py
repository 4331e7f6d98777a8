"""Chooses the implementation of interface.py that serves a device."""

import logging
from functools import cache
from importlib import import_module

import torch

from .interface import Backend
from .self_check import verify

logger = logging.getLogger(__name__)
CHOICES = ("auto", "reference")


@cache
def best_backend(device: torch.device) -> tuple[str, str]:
    """The name of the fastest backend for this device, and the reason."""
    if device.type != "cuda" or not torch.version.cuda:
        return "reference", "the fast backends need an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    capability = f"compute capability {major}.{minor}"
    if (major, minor) == (9, 0):
        return "hopper", f"{capability} has FP8 tensor cores, but no block scales"
    if major == 10:
        return "blackwell", f"{capability} has block-scaled tensor cores"
    return (
        "reference",
        f"the fast backends need compute capability 9.0 or 10.x, not {major}.{minor}",
    )


def backend_name(device: torch.device, choice: str = "auto") -> str:
    """The backend that `choice` means on this device."""
    if choice not in CHOICES:
        raise ValueError(f"backend must be one of {CHOICES}, but it is {choice!r}")
    return best_backend(device)[0] if choice == "auto" else choice


@cache
def select(device: torch.device, choice: str = "auto") -> Backend:
    """A fast backend must pass its self-check first, once for each GPU."""
    name = backend_name(device, choice)
    backend = import_module(f"{__name__}.{name}")
    if name != "reference":
        index = torch.cuda.current_device() if device.index is None else device.index
        verify(backend, torch.device("cuda", index))
    elif choice == "auto" and device.type == "cuda":
        logger.warning(
            "MXFP8 uses the reference backend on %s, which is exact but slower than bf16: %s.",
            device,
            best_backend(device)[1],
        )
    return backend
