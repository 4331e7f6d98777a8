"""Cuts replies into ranges of columns, so that one travels while the next is computed.

Each column is summed on its own, so the cuts change no bit. All ranks must make the same ones, so
`rows` is the most that any of them could get back.
"""

from itertools import pairwise

from torch import Tensor

from .interface import Columns

Pieces = list[Columns | None]
WHOLE: Pieces = [None]
STEP = 384  # two tiles of the GEMM
# The least bytes of a piece. A smaller one hides less than it costs, and NCCL's costs host time.
FOR_PEERS, FOR_NCCL = 48 * 2**20, 256 * 2**20


def of(x_RD: Tensor, columns: Columns | None) -> Tensor:
    return x_RD if columns is None else x_RD[:, slice(*columns)]


def _cut(width: int, shares: list[float]) -> Pieces:
    cuts = {round(share * width / STEP) * STEP for share in shares}
    inner = sorted(cut for cut in cuts if 0 < cut < width)
    return list(pairwise([0, *inner, width])) if inner else WHOLE


def _even(width: int, most: int) -> Pieces:
    count = min(most, 3)
    return _cut(width, [index / count for index in range(1, count)])


def for_peers(rows: int, width: int) -> Pieces:
    """NVLink is about as fast as the GEMM, so the pieces are equal."""
    return _even(width, 2 * rows * width // FOR_PEERS)


def for_one_hop(rows: int, width: int) -> Pieces:
    return _even(width, 2 * rows * width // FOR_NCCL)


def for_two_hops(rows: int, width: int) -> Pieces:
    """The network is slower, so a piece travels for as long as a larger one takes to compute."""
    return _cut(width, [1 / 6, 1 / 2]) if 2 * rows * width >= 2 * FOR_NCCL else WHOLE
