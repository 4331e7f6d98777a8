"""Registers functions as `torch.library` ops, and spares plain eager calls the dispatcher."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo.eval_frame import get_eval_frame_callback

R = TypeVar("R")
_PLAIN = {Tensor, nn.Parameter, list, torch.dtype, str, bool, int, float, type(None)}
# Modes, transforms and tracers each add a dispatch key to these two.
_ORDINARY = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView).raw_repr()


def _is_plain(arguments: Any) -> bool:
    """Whether no mode, compiler, profiler or tensor subclass would miss the op."""
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    if keys & ~_ORDINARY or get_eval_frame_callback() or torch.autograd._profiler_enabled():
        return False
    kinds = set(map(type, arguments))
    if list in kinds:
        kinds.update([type(x) for items in arguments if type(items) is list for x in items])
    return kinds <= _PLAIN and not arguments[0].is_meta


def operator(name: str, fake: Callable[..., Any]) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """For a function of positional arguments, a tensor first, that is called without grad mode.

    `fake` gives its results' shapes. The dispatcher costs as much as several kernel launches.
    """

    def register(function: Callable[..., R]) -> Callable[..., R]:
        op = torch.library.custom_op(f"titan_mxfp8::{name}", function, mutates_args=())
        op.register_fake(fake)

        def call(*arguments: Any) -> R:
            direct = not torch.compiler.is_compiling() and _is_plain(arguments)
            return function(*arguments) if direct else op(*arguments)

        return call

    return register
