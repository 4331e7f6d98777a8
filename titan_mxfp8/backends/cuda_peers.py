"""Reading other ranks' memory, on our kernels. interface.py documents each function."""

import torch
from cuda.bindings import driver
from torch import Tensor

from ..formats import Choices, Outboxes
from . import structs
from .compiler import checked
from .cuda import address
from .driver import launch

SMS, THREADS = 32, 1024  # 4 MiB in flight: what NVLink carries in 10 microseconds
_NO_CHOICES = structs.Choices(None, None, 0, 0)


def has_atomics(device: int, peer: int) -> bool:
    """A barrier needs them. NVLink has them, and PCIe does not."""
    attribute = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    pair = (checked(driver.cuDeviceGet(index)) for index in (device, peer))
    return bool(checked(driver.cuDeviceGetP2PAttribute(attribute, *pair)))


def fetch_rows(
    outboxes: Outboxes, out_VW: Tensor, present: Tensor, choices: Choices | None = None
) -> None:
    (V, W), P, to_fill = out_VW.shape, len(outboxes.each), _NO_CHOICES
    if choices:
        scores_VK, ids_VK, E = choices
        to_fill = structs.Choices(scores_VK.data_ptr(), ids_VK.data_ptr(), ids_VK.shape[1], E)
    arguments = structs.fetch_rows(
        outboxes=outboxes.table_P2.data_ptr(),
        ranks=P,
        tokens=V // P,
        vectors=W // 16,
        out=out_VW.data_ptr(),
        present=present.data_ptr(),
        choices=to_fill,
    )
    launch(arguments, (), out_VW.device, SMS, THREADS)


def fetch_sums(
    outboxes: Outboxes,
    shape_VD: tuple[int, int],
    rank_TK: Tensor,
    out_TN: Tensor | None,
    score_grads_TK: Tensor | None,
    first_column: int = 0,
) -> None:
    (V, D), (T, K), P = shape_VD, rank_TK.shape, len(outboxes.each)
    arguments = structs.fetch_sums(
        outboxes=outboxes.table_P2.data_ptr(),
        ranks=P,
        capacity=V // P,
        rank_of=rank_TK.data_ptr(),
        tokens=T,
        top_k=K,
        width=D,
        first_column=first_column,
        columns=0 if out_TN is None else out_TN.shape[1],
        out=address(out_TN),
        score_grads=address(score_grads_TK),
    )
    dtype = torch.bfloat16 if out_TN is None else out_TN.dtype
    launch(arguments, (dtype,), rank_TK.device, SMS, THREADS, shared=8 * P)
