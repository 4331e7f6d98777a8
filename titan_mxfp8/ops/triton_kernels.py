"""The kernels that are written in Triton, which every fast backend shares."""

from functools import cache
from importlib import import_module
from typing import Any

from ..backends import reference
from ..backends.interface import Backend
from ..backends.shapes import Shapes


class _Nothing:
    """Each kernel fills tensors that it is given, so there is nothing to do for their shapes."""

    def __getattr__(self, name: str) -> Any:
        return lambda *arguments: None


@cache
def _module(name: str) -> Any:
    """Imported late: a build of torch for CPUs has no Triton."""
    return import_module(f"..backends.{name}", __package__)


def kernels(name: str, backend: Backend) -> Any:
    """The module of that name in backends/, or its twin."""
    if isinstance(backend, Shapes):
        return _Nothing()
    return _module(f"{name}_reference" if backend is reference else name)
