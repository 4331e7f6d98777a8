"""Registers a stage as a `torch.library` op, and spares plain eager calls the dispatcher."""

from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, get_type_hints

import torch
from torch import Tensor, nn

from ..backends import backend_name, select
from ..backends.interface import Backend
from ..backends.replay import replayed
from ..backends.shapes import Shapes
from ..compat import is_watched
from .records import Layout, flatten, layout_of, unflatten

P = ParamSpec("P")
R = TypeVar("R")
_LIBRARY = torch.library.Library("titan_mxfp8", "FRAGMENT")
_SCHEMA = {Tensor: "Tensor", torch.dtype: "ScalarType", int: "SymInt"}
_PLAIN = {Tensor, nn.Parameter, type(None)}

# How ops are run: straight on a backend, or through the dispatcher on the backend of that name.
Runner = Backend | str


def runner(backend: str, first: Tensor, *others: Tensor | None) -> Runner:
    """For the ops of one pass over these tensors. `backend` is "auto" or "reference".

    The dispatcher costs as much as a launch, so it is for calls that someone would miss.
    """
    if torch.compiler.is_compiling() or is_watched() or first.is_meta:
        return backend
    is_plain = type(first) in _PLAIN and _PLAIN.issuperset(map(type, others))
    return select(first.device, backend) if is_plain else backend


def _schema(arguments: Layout, results: Layout) -> str:
    listed = [
        f"{_SCHEMA.get(kind, kind.__name__)}{'?' * may_be_none} {name}"
        for name, kind, may_be_none in arguments.leaves
    ]
    return f"({', '.join(listed)}, str backend) -> ({', '.join(['Tensor'] * len(results.leaves))})"


def _apart(results: list[Tensor | None], arguments: tuple[Any, ...]) -> Any:
    """An op may return no argument, and no tensor twice."""
    seen = set(map(id, arguments))
    for index, tensor in enumerate(results):
        if tensor is not None and id(tensor) in seen:
            results[index] = tensor.clone()
        seen.add(id(tensor))
    return tuple(results) if len(results) > 1 else results[0]


def operator(stage: Callable[Concatenate[Backend, P], R]) -> Callable[Concatenate[Runner, P], R]:
    """Makes `titan_mxfp8::stage`. Callers give a `runner`, and turn grad mode off.

    Arguments are positional, and the first holds a tensor. They and the result may be records.
    Behind the dispatcher the stage is `replayed`, and has to keep the rules of that.
    """
    _, *hints, (_, result) = get_type_hints(stage).items()
    arguments, results = layout_of(NamedTuple("Arguments", hints)), layout_of(result)  # type: ignore[misc, operator]
    name, is_single = stage.__name__, len(results.leaves) == 1

    def flat(backend: Any, *leaves: Any) -> Any:
        result = stage(backend, *unflatten(leaves, arguments))  # type: ignore[call-arg]
        return _apart(flatten(result, results), leaves)

    flat.__qualname__ = name
    planned = replayed(flat)

    def real(*leaves: Any) -> Any:
        return planned(select(leaves[0].device, leaves[-1]), *leaves[:-1])

    def fake(*leaves: Any) -> Any:
        return flat(Shapes(backend_name(leaves[0].device, leaves[-1])), *leaves[:-1])

    _LIBRARY.define(name + _schema(arguments, results), tags=[torch.Tag.needs_exact_strides])
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    op = getattr(torch.ops.titan_mxfp8, name).default
    torch.library.register_fake(op, fake, lib=_LIBRARY)

    def call(run_on: Runner, *given: Any) -> Any:
        if type(run_on) is not str:
            return stage(run_on, *given)  # type: ignore[arg-type, call-arg]
        leaves = op(*flatten(given, arguments), run_on)
        return unflatten([leaves] if is_single else leaves, results)

    call.__qualname__ = name
    call.op = op  # type: ignore[attr-defined]
    return call  # type: ignore[return-value]
