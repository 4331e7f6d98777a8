"""Runs an attention's q, k and v as one linear, though the model calls them one by one."""

from typing import Any

import torch
from torch import Tensor, nn

from ...compat import hooks_of, version_of
from ...layer.joint import can_join, joint_linears
from ...nn.linear import MXFP8Linear, without_fp16

NAMES = ("q_proj", "k_proj", "v_proj")


def projections_of(module: nn.Module) -> list[Any]:
    """The three if they can be joined. Cross-attention, whose inputs differ, is not causal."""
    three = [getattr(module, name, None) for name in NAMES]
    if not getattr(module, "is_causal", False) or {*map(type, three)} != {nn.Linear}:
        return []
    outputs, inputs = zip(*[linear.weight.shape for linear in three], strict=True)  # type: ignore[union-attr]
    return three if len({*inputs}) == 1 and can_join(outputs) else []


def _state(x: Tensor) -> tuple[int | None, bool]:
    return None if torch.compiler.is_compiling() else version_of(x), torch.is_grad_enabled()


class Query(MXFP8Linear):
    """Leaves the results of k and v on its input: a compiled checkpoint may change no module."""

    others: tuple["Follower", "Follower"]

    def forward(self, x: Tensor) -> Tensor:
        three = self, *self.others
        weights = [linear.weight for linear in three]
        # A copy of this module alone has copies of the others, which `to` does not move.
        is_alike = len({(type(w), w.dtype, w.device) for w in weights}) == 1
        # FSDP gathers a weight in such a hook, if it has wrapped that linear by itself.
        if not is_alike or hooks_of(three[1])[0] or hooks_of(three[2])[0]:
            return super().forward(x)
        biases = [linear.bias for linear in three]
        q, k, v = joint_linears(without_fp16(x), weights, biases, self.options.of(self))
        x.mxfp8_results = [(three[1], _state(x), k), (three[2], _state(x), v)]  # type: ignore[attr-defined]
        return q


class Follower(MXFP8Linear):
    def forward(self, x: Tensor) -> Tensor:
        results = getattr(x, "mxfp8_results", [])
        for index, (linear, state, result) in enumerate(results):
            if linear is self and state == _state(x):
                results.pop(index)
                return result
        return super().forward(x)


def join(q: Any, k: Any, v: Any) -> None:
    q.__class__, k.__class__, v.__class__, q.others = Query, Follower, Follower, (k, v)
    q.shared_input = k.shared_input = v.shared_input = None
