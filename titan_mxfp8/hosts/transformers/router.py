"""Gives the routers of Qwen's kind one kernel for their softmax, `topk` and normalization."""

from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...layer.router import softmax_top_k


def _route(router: Any, x: Tensor, normalizes: bool, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    logits_TE = F.linear(x if x.ndim == 2 else x.flatten(0, -2), router.weight)
    scores_TK, ids_TK = softmax_top_k(logits_TE, router.top_k, normalizes, backend)
    return logits_TE, scores_TK, ids_TK


def _normalizes(router: Any) -> bool:
    return bool(getattr(router, "norm_topk_prob", True))


def _agrees(kind: Any, normalizes: bool) -> bool:
    """Each family has a class of its own, and releases change them, so this tries the class.

    The stand-in has few attributes: a router with a bias, groups, a scale or noise fails on it.
    """
    draw = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 8, 8, generator=draw, device="cpu").bfloat16()
    sizes = {"hidden_dim": 8, "num_experts": 8, "top_k": 3}
    router = SimpleNamespace(weight=weight, norm_topk_prob=normalizes, **sizes)
    try:
        ours = _route(router, x.view(2, 4, 8), normalizes, "reference")
        torch.testing.assert_close(kind.forward(router, x.view(2, 4, 8)), ours)
    except Exception:  # a router of another kind can raise anything
        return False
    return True


@cache
def _patch(kind: Any) -> None:
    """A subclass for each family could not be pickled."""
    stock = kind.forward

    @wraps(stock)
    def forward(router: Any, *args: Any, **kwargs: Any) -> Any:
        tried = getattr(router, "mxfp8_route", None)
        is_plain = len(args) == 1 and not kwargs and not isinstance(router.weight, DTensor)
        if tried and tried[0] == _normalizes(router) and is_plain:
            return _route(router, args[0], *tried)
        return stock(router, *args, **kwargs)

    kind.forward = forward


def fuse(module: Any, backend: str) -> None:
    """Leaves any other module as it is."""
    kind: Any = type(module)
    if not kind.__name__.endswith("Router"):
        return
    normalizes = _normalizes(module)
    if _agrees(kind, normalizes):
        _patch(kind)
        module.mxfp8_route = normalizes, backend
