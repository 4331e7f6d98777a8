"""The size of Blackwell's blocked scale layout. kernels/blocked.cuh has the layout itself."""

from collections.abc import Sequence

from torch import Tensor

TILE_ROWS, TILE_COLUMNS = 128, 4


def blocked_shape(shape: Sequence[int], offs: Tensor | None, along_k: bool) -> tuple[int, int]:
    """Only the device knows the groups' sizes, so there is one spare tile for each."""
    *batch, rows, columns = shape
    rows, columns = rows + -rows % TILE_ROWS, columns + -columns % TILE_COLUMNS
    if batch:
        return batch[0], rows * columns
    groups = 0 if offs is None else offs.shape[0]
    return (
        (rows, columns + groups * TILE_COLUMNS) if along_k else (rows + groups * TILE_ROWS, columns)
    )
