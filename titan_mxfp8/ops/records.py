"""Turns nested named tuples into flat lists and back: neither ops nor autograd take records."""

from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Any, NamedTuple, Union, get_args, get_origin, get_type_hints

from torch import Tensor


class Layout(NamedTuple):
    """How the values of one type hint are flattened. A leaf has no `record`.

    Missing values and scales have None for each leaf. Where the hint admits a tensor in their
    place, that takes the first leaf.
    """

    leaves: tuple[tuple[str, type, bool], ...]  # the name, the type, and whether it may be None
    record: Any = None
    fields: tuple["Layout", ...] = ()
    or_tensor: bool = False
    tensors: tuple[int, ...] = ()  # which leaves
    others: tuple[int, ...] = ()


def layout_of(hint: Any, name: str = "", *, whole: tuple[type, ...] = ()) -> Layout:
    """Records of the types in `whole` stay leaves."""
    choices = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    record = next((choice for choice in choices if hasattr(choice, "_fields")), None)
    if record is None or record in whole:
        return Layout(((name, choices[0], NoneType in choices),))
    hints = get_type_hints(record).items()
    fields = tuple(
        layout_of(own, f"{name}_{field}".lstrip("_"), whole=whole) for field, own in hints
    )
    leaves = tuple(
        (leaf, kind, may_be_none or len(choices) > 1)
        for field in fields
        for leaf, kind, may_be_none in field.leaves
    )
    tensors = tuple(index for index, (_, kind, _) in enumerate(leaves) if kind is Tensor)
    others = tuple(index for index in range(len(leaves)) if index not in tensors)
    return Layout(leaves, record, fields, Tensor in choices, tensors, others)


def flatten(value: Any, layout: Layout) -> list[Any]:
    if not isinstance(value, tuple):
        return [value] + [None] * (len(layout.leaves) - 1)
    if len(layout.fields) == len(layout.leaves):
        return list(value)
    leaves = []
    for item, field in zip(value, layout.fields):  # noqa: B905 (the compiler cannot trace `strict`)
        leaves += [item] if field.record is None else flatten(item, field)
    return leaves


def unflatten(leaves: Sequence[Any], layout: Layout, start: int = 0) -> Any:
    if layout.record is None:
        return leaves[start]
    if len(layout.fields) == len(layout.leaves):
        items = leaves[start : start + len(layout.leaves)]
        if (layout.or_tensor or layout.record._fields[0] == "values") and items[1] is None:
            return items[0]
        return layout.record(*items)
    fields = []
    for field in layout.fields:
        fields.append(leaves[start] if field.record is None else unflatten(leaves, field, start))
        start += len(field.leaves)
    return layout.record(*fields)
