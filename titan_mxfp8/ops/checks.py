"""Argument checks that the public functions share."""

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from ..backends.interface import BLOCK, MAX_EXPERTS
from ..parallel.gathered import GatheredWeight

FLOATS = (torch.bfloat16, torch.float32)
MAX_ROWS = 2**30  # row numbers are int32, with room for padding
MAX_WIDTH = 2**20
MAX_TOP_K = 256
_KNOWN_WRAPPERS = (GatheredWeight, AsyncCollectiveTensor, FakeTensor, FunctionalTensor)


def _is_foreign_wrapper(tensor: Tensor) -> bool:
    """A wrapper has no memory of its own, so a kernel would get a null pointer."""
    kind = type(tensor)
    if kind is Tensor or kind is nn.Parameter or isinstance(tensor, _KNOWN_WRAPPERS):
        return False
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def check_tensor(
    name: str,
    tensor: Tensor,
    axes: str | None,
    dtypes: tuple[torch.dtype, ...] = FLOATS,
    *,
    mx: bool = False,
) -> None:
    """`axes` has one letter per axis, or is None for any rank. `mx` admits an `MXTensor`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but it is a {type(tensor).__name__}")
    if _is_foreign_wrapper(tensor) and not (mx and hasattr(tensor, "qdata")):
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
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        places = ", ".join([f"{name} is on {device}" for name, device in devices.items()])
        raise ValueError(f"all tensors must be on one device, but {places}")
