"""`blocked_scales`: the scale layout of Blackwell's tensor cores."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends import backend_name
from ..backends.layout import TILE_COLUMNS, TILE_ROWS, blocked_shape
from ..backends.reference import check_offsets
from .checks import MAX_ROWS, check_devices, check_tensor
from .library import operator


def _tiled(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    padded = F.pad(matrix, (0, -columns % TILE_COLUMNS, 0, -rows % TILE_ROWS))
    down, across = len(padded) // TILE_ROWS, padded.shape[1] // TILE_COLUMNS
    return padded.reshape(down, 4, 32, across, TILE_COLUMNS).permute(0, 3, 2, 1, 4).flatten()


def reference(scales: Tensor, offs: Tensor | None, along_k: bool) -> Tensor:
    """The kernel's twin in plain PyTorch."""
    if offs is None:
        groups = list(scales) if scales.ndim == 3 else [scales]
    else:
        axis, bounds = int(along_k), [0, *offs.tolist()]
        check_offsets(offs, scales.shape[axis], "column" if along_k else "row")
        groups = [scales.narrow(axis, start, end - start) for start, end in pairwise(bounds)]
    out = scales.new_zeros(blocked_shape(scales.shape, offs, along_k))
    if out.numel():
        used = torch.cat([_tiled(group) for group in groups])
        out.view(-1)[: len(used)] = used
    return out


def _fake_blocked(scales: Tensor, offs: Tensor | None, along_k: bool) -> Tensor:
    return scales.new_empty(blocked_shape(scales.shape, offs, along_k))


@operator("blocked_scales", _fake_blocked)
def _blocked(scales: Tensor, offs: Tensor | None, along_k: bool) -> Tensor:
    arguments = scales.view(torch.uint8), None if offs is None else offs.contiguous(), along_k
    if backend_name(scales.device) == "reference":
        return reference(*arguments).view(scales.dtype)
    from ..backends.blackwell import blocked  # only CUDA builds of torch can import it

    return blocked(*arguments).view(scales.dtype)


def blocked_scales(scales: Tensor, offs: Tensor | None = None, groups_along: str = "M") -> Tensor:
    """Row-major e8m0 scales in tiles of 128 x 4, as `torch._scaled_grouped_mm` reads them.

    `offs` holds int32 group ends, which count rows for "M" and columns of `scales` for "K". Each
    group is padded with zeros on its own, and whatever follows the last one is zero. Without
    `offs`, [M, K] is one group, and [E, N, K] gives each expert's tiles as one row.
    """
    check_tensor("scales", scales, None, (torch.float8_e8m0fnu, torch.uint8))
    if groups_along not in ("M", "K"):
        raise ValueError(f'groups_along must be "M" or "K", but it is {groups_along!r}')
    if scales.ndim != 2 and (scales.ndim != 3 or offs is not None):
        raise ValueError(
            "scales must be shaped [M, K], or [E, N, K] with no offs, "
            f"but its shape is {list(scales.shape)}"
        )
    rows = scales.shape[-2] * (scales.shape[0] if scales.ndim == 3 else 1)
    if rows > MAX_ROWS or scales.shape[-1] > MAX_ROWS:
        raise ValueError(
            f"scales may have at most {MAX_ROWS} rows and as many columns, "
            f"but its shape is {list(scales.shape)}"
        )
    if offs is not None:
        check_tensor("offs", offs, "G", (torch.int32,))
        check_devices(scales=scales, offs=offs)
        if not offs.shape[0]:
            raise ValueError("offs must hold the end of at least one group, but it is empty")
    return _blocked(scales, offs, offs is not None and groups_along == "K")
