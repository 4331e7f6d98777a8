"""A backend that only allocates its results, so that each op is its own fake implementation.

interface.py documents each function. Those that no op calls are left out.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import (
    BLOCK,
    E4M3,
    BiasGrads,
    Gating,
    HiddenGrads,
    OutputBias,
    Panels,
    Routing,
    Rows,
    TiedRows,
    TiedTiles,
    Tiles,
    empty_panels,
    empty_rows,
    empty_tiles,
)
from .layout import blocked_shape


def _values(x: Tensor | Rows | Tiles) -> Tensor:
    return x if isinstance(x, Tensor) else x.values


class Shapes:
    def __init__(self, stands_for: str) -> None:
        self.transposes = stands_for == "hopper"

    def quantize(self, x: Tensor) -> Rows:
        scales = x.new_empty((*x.shape[:-1], x.shape[-1] // BLOCK), dtype=torch.uint8)
        return Rows(x.new_empty(x.shape, dtype=E4M3), scales)

    def rows(self, x_RC: Tensor | Rows) -> TiedRows:
        return TiedRows(*self.quantize(_values(x_RC)))

    def weight(
        self, parts_ENC: Sequence[Tensor | Tiles], *, plain: bool = True, transposed: bool = False
    ) -> list[TiedTiles]:
        first = _values(parts_ENC[0])
        E, N, C = first.shape
        N = N * len(parts_ENC)
        shapes = [(E, N, C)] * plain + [(E, C, N)] * transposed
        return [TiedTiles(*empty_tiles(*shape, first.device)) for shape in shapes]

    def blocked(self, scales: Tensor, offs: Tensor | None, along_k: bool) -> Tensor:
        return scales.new_empty(blocked_shape(scales.shape, offs, along_k))

    def route(self, ids_TK: Tensor, num_experts: int, num_rows: int | None = None) -> Routing:
        shapes = [num_experts], [ids_TK.numel() if num_rows is None else num_rows], ids_TK.shape
        return Routing(*[ids_TK.new_empty(shape, dtype=torch.int32) for shape in shapes])

    def check_offsets(self, offs_E: Tensor, num_rows: int) -> None:
        pass

    def matmul(
        self, a_RC: TiedRows, w_ENC: TiedTiles, routing: Routing, dtype: torch.dtype, **mode: bool
    ) -> Tensor:
        rows = a_RC.values if routing.slot_R is None else routing.slot_R
        return rows.new_empty((rows.shape[0], w_ENC.values.shape[1]), dtype=dtype)

    def panels(self, b_RC: TiedRows, a_TN: TiedRows, routing: Routing) -> Panels:
        return self._panels(b_RC.values, routing)

    def _panels(self, like_RC: Tensor, routing: Routing) -> Panels:
        (R, C), device = like_RC.shape, like_RC.device
        if self.transposes:
            return empty_panels(R, [C], routing, device)[0]
        return Panels(*empty_rows(R, C, device))

    def weight_grad(self, *operands: Any, **mode: bool) -> None:
        pass

    def activate(self, pre_RP: Tensor, routing: Routing, gating: Gating) -> TiedRows:
        R, P = pre_RP.shape
        return TiedRows(*empty_rows(R, P // gating.inputs, pre_RP.device))

    def activate_backward(
        self, grad_RH: Tensor, pre_RP: Tensor, routing: Routing, gating: Gating, partners_TD: Any
    ) -> HiddenGrads:
        panels = [partners_TD and self._panels(x, routing) for x in (pre_RP, grad_RH)]
        scores_TK, bias_EP = (
            None if x is None else x.new_empty(x.shape) for x in (gating.scores_TK, gating.bias_EP)
        )
        return HiddenGrads(self.rows(pre_RP), panels[0], panels[1], scores_TK, bias_EP)

    def combine(self, rows_RD: Tensor, routing: Any, dtype: torch.dtype, *more: Any) -> Tensor:
        return rows_RD.new_empty((routing.row_TK.shape[0], rows_RD.shape[1]), dtype=dtype)

    def output_bias_grads(self, grad_TD: Any, routing: Routing, bias: OutputBias) -> BiasGrads:
        return BiasGrads(*[None if x is None else x.new_empty(x.shape) for x in bias])  # type: ignore[arg-type]
