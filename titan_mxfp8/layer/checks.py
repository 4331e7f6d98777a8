"""Argument checks that the public functions share."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..compat import TRANSPARENT_WRAPPERS, shard_of
from ..formats import ACTIVATIONS, BLOCK, MAX_EXPERTS, Activation
from ..weights.gathered import GatheredWeight

if TYPE_CHECKING:
    from .experts import Weights

F = TypeVar("F", bound=Callable[..., None])

FLOATS = (torch.bfloat16, torch.float32)
MAX_ROWS = 2**30  # row numbers are int32, with room for padding
MAX_WIDTH = 2**20
MAX_TOP_K = 256
_MOST_KINDS = 1024
_KNOWN_WRAPPERS = (GatheredWeight, *TRANSPARENT_WRAPPERS)


def once_for_each_kind(check: F) -> F:
    """For a check of tensors' types, shapes, dtypes and devices: a twentieth of a small call."""
    passed: set[tuple[Any, ...]] = set()

    def call(*tensors: Any) -> None:
        if torch.compiler.is_compiling():
            return check(*tensors)
        kind: tuple[Any, ...] = ()
        for x in tensors:
            if type(x) is not Tensor and type(x) is not nn.Parameter and x is not None:
                return check(*tensors)
            kind += (None,) if x is None else (x.shape, x.dtype, x.device)
        if kind not in passed:
            check(*tensors)
            if len(passed) == _MOST_KINDS:
                passed.clear()
            passed.add(kind)

    return call  # type: ignore[return-value]


def _is_foreign_wrapper(tensor: Tensor) -> bool:
    """A wrapper has no memory of its own, so a kernel would get a null pointer."""
    if isinstance(tensor, _KNOWN_WRAPPERS):
        return False
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def check_tensor(
    name: str,
    tensor: Tensor,
    axes: str | None,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
    *,
    mx: bool = False,
) -> None:
    """`axes` has one letter per axis, or is None for any rank. `mx` admits an `MXTensor`."""
    is_plain = type(tensor) is Tensor or type(tensor) is nn.Parameter
    if not is_plain and not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but it is a {type(tensor).__name__}")
    if not is_plain and _is_foreign_wrapper(tensor) and not (mx and hasattr(tensor, "qdata")):
        raise TypeError(
            f"{name} must be a plain tensor, but it is a {type(tensor).__name__}. Pass the tensor "
            "that it wraps, such as a DTensor's to_local()."
        )
    if axes is not None and tensor.ndim != len(axes):
        raise ValueError(
            f"{name} must be shaped [{', '.join(axes)}], but its shape is {list(tensor.shape)}"
        )
    if tensor.dtype not in dtypes:
        allowed = " or ".join([str(dtype) for dtype in dtypes])
        raise TypeError(f"{name} must be {allowed}, but it is {tensor.dtype}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], because: str) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must be shaped {list(shape)} to match {because}, "
            f"but its shape is {list(tensor.shape)}"
        )


def check_width(name: str, width: int) -> None:
    if width % BLOCK or not 0 < width <= MAX_WIDTH:
        raise ValueError(
            f"MXFP8 needs {name} to be a multiple of {BLOCK}, from {BLOCK} to {MAX_WIDTH}, "
            f"but it is {width}"
        )


def check_counts(experts: int, rows: int) -> None:
    if not 0 < experts <= MAX_EXPERTS:
        raise ValueError(f"there must be 1 to {MAX_EXPERTS} experts, but there are {experts}")
    if rows > MAX_ROWS:
        raise ValueError(f"one call takes at most {MAX_ROWS} rows, but this one has {rows}")


def check_top_k(top_k: int) -> None:
    if not 0 < top_k <= MAX_TOP_K:
        raise ValueError(f"a token must have 1 to {MAX_TOP_K} experts, but top-k is {top_k}")


def check_devices(**tensors: Tensor | None) -> None:
    device = None
    for tensor in tensors.values():
        if tensor is None:
            continue
        if device is not None and tensor.device != device:
            places = [f"{name} is on {x.device}" for name, x in tensors.items() if x is not None]
            raise ValueError(f"all tensors must be on one device, but {', '.join(places)}")
        device = tensor.device


def check_group(group: ProcessGroup) -> int:
    """Returns its size."""
    if not isinstance(group, ProcessGroup):
        raise TypeError(
            "group must be a ProcessGroup that holds this rank, such as mesh.get_group(), "
            f"but it is {group!r}"
        )
    return group.size()


def check_activation(activation: Activation, has_gate: bool) -> None:
    kind, alpha, limit, up_offset = activation
    if kind not in ACTIVATIONS:
        raise ValueError(f"activation must be one of {ACTIVATIONS}, but it is {kind!r}")
    if not (0 < alpha < math.inf and (alpha == 1 or kind == "silu")):
        raise ValueError(f'alpha must be 1, or for "silu" any positive number, but it is {alpha}')
    if not (limit is None or limit > 0):
        raise ValueError(f"limit must be positive or None, but it is {limit}")
    if not abs(up_offset) < math.inf or (up_offset and not has_gate):
        raise ValueError(f"up_offset must be finite, and 0 with no gate, but it is {up_offset}")


def check_experts(
    x: Tensor,
    scores: Tensor | None,
    ids: Tensor | None,
    weights: "Weights",
    activation: Activation,
    ranks: int,
) -> None:
    gate, up, down, gate_up_bias, down_bias = [shard_of(w) for w in weights[:5]]
    experts = "" if ids is None else "E"
    check_tensor("x", x, "TD")
    check_tensor("w_down", down, experts + "DH")
    way = -1 if weights.flipped else 1
    (T, D), E, H = x.shape, down.shape[:-2], down.shape[-2 if weights.flipped else -1]
    check_width("the model width", D)
    check_width("the experts' hidden size", H)
    check_shape("w_down", down, (*E, *(D, H)[::way]), "x")
    P = H if gate is None else 2 * H
    for name, tensor, axes, shape in (
        ("w_gate", gate, "HD", (P if up is None else H, D)),
        ("w_up", up, "HD", (H, D)),
        ("the bias of gate and up", gate_up_bias, "P", (P,)),
        ("the bias of down", down_bias, "D", (D,)),
    ):
        if tensor is not None:
            check_tensor(name, tensor, experts + axes)
            check_shape(name, tensor, (*E, *shape[::way]), "w_down")
    if ids is not None and scores is not None:
        check_tensor("scores", scores, "TK", (*FLOATS, torch.float16))
        check_tensor("expert_ids", ids, "TK", (torch.int64, torch.int32))
        check_top_k(ids.shape[1])
        check_shape("expert_ids", ids, (T, ids.shape[1]), "x")
        check_shape("scores", scores, (T, ids.shape[1]), "expert_ids")
    check_activation(activation, gate is not None)
    check_counts(ranks * E[0] if E else 1, T if ids is None else ids.numel())
    check_devices(x=x, scores=scores, expert_ids=ids, w_gate=gate, w_up=up, w_down=down)
