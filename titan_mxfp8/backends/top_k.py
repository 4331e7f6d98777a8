"""A router's choice of experts, in Triton. top_k_reference.py has the twins and documents them.

T tokens, E experts, K experts per token.
"""

from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from .triton_launch import launch

_VALUES_PER_BLOCK = 2048


@triton.jit
def _block(T, E: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr):  # type: ignore[no-untyped-def]
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, COLS)[None, :]
    return token, expert, (token < T) & (expert < E)


@triton.jit
def _best(score, expert, free, COLS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Of each token's free experts, the best one and its score."""
    score = tl.where(score == score, score, float("inf"))  # NaN wins, as in `torch.topk`
    best = tl.max(tl.where(free, score, float("-inf")), 1, keep_dims=True)
    return tl.min(tl.where(free & (score == best), expert, COLS), 1, keep_dims=True), best


@triton.jit
def _softmax(logits, inside):  # type: ignore[no-untyped-def]
    logit = tl.load(logits, inside, other=float("-inf")).to(tl.float32)
    power = tl.exp(logit - tl.max(logit, 1, keep_dims=True))
    return power / tl.sum(power, 1, keep_dims=True)


@triton.jit
def _top_k(  # type: ignore[no-untyped-def]
    scores, ids, counts, T, E: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr
):
    token, expert, inside = _block(T, E, ROWS, COLS)
    score, free = tl.load(scores + token * E + expert, inside, other=0.0), inside
    for k in tl.static_range(K):
        chosen, _ = _best(score, expert, free, COLS)
        tl.store(ids + token * K + k, chosen.to(tl.int64), token < T)
        free = free & (expert != chosen)
    count = tl.sum((inside & ~free).to(tl.int32), 0, keep_dims=True)
    tl.atomic_add(counts + expert, count, expert < E, "relaxed")


@triton.jit
def _softmax_top_k(  # type: ignore[no-untyped-def]
    logits, scores, ids, NORMALIZES: tl.constexpr, SLOTS: tl.constexpr,
    T, E: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    token, expert, inside = _block(T, E, ROWS, COLS)
    share, free = _softmax(logits + token * E + expert, inside), inside
    slot = tl.arange(0, SLOTS)[None, :]
    own_scores, own_ids = tl.zeros((ROWS, SLOTS), tl.float32), tl.zeros((ROWS, SLOTS), tl.int64)
    for k in tl.static_range(K):
        chosen, best = _best(share, expert, free, COLS)
        own_scores = tl.where(slot == k, tl.where(best > 1, float("nan"), best), own_scores)
        own_ids = tl.where(slot == k, chosen.to(tl.int64), own_ids)
        free = free & (expert != chosen)
    if NORMALIZES:
        own_scores /= tl.sum(own_scores, 1, keep_dims=True)
    tl.store(scores + token * K + slot, own_scores, (token < T) & (slot < K))
    tl.store(ids + token * K + slot, own_ids, (token < T) & (slot < K))


@triton.jit
def _softmax_top_k_grad(  # type: ignore[no-untyped-def]
    logits, grads, ids, out, NORMALIZES: tl.constexpr,
    T, E: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
):  # fmt: skip
    token, expert, inside = _block(T, E, ROWS, COLS)
    grad, is_chosen = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.int1)
    for k in tl.static_range(K):
        is_this = expert == tl.load(ids + token * K + k, token < T).to(tl.int32)
        grad = tl.where(is_this, tl.load(grads + token * K + k, token < T).to(tl.float32), grad)
        is_chosen |= is_this
    share = _softmax(logits + token * E + expert, inside & is_chosen if NORMALIZES else inside)
    mean = tl.sum(share * grad, 1, keep_dims=True)
    tl.store(out + token * E + expert, share * (grad - mean), inside)


_power_of_2 = cache(triton.next_power_of_2)


def _launch(kernel: object, like_TE: Tensor, K: int, *rest: object) -> None:
    T, E = like_TE.shape
    rows = max(_VALUES_PER_BLOCK // _power_of_2(E), 1)
    launch(
        kernel, (-(-T // rows), 1, 1), like_TE.contiguous(), *rest, T, E, K, rows, _power_of_2(E)
    )


def top_k(scores_TE: Tensor, ids_TK: Tensor, counts_E: Tensor) -> None:
    _launch(_top_k, scores_TE, ids_TK.shape[1], ids_TK, counts_E)


def softmax_top_k(logits_TE: Tensor, normalizes: bool, scores_TK: Tensor, ids_TK: Tensor) -> None:
    K = ids_TK.shape[1]
    _launch(_softmax_top_k, logits_TE, K, scores_TK, ids_TK, normalizes, _power_of_2(K))


def softmax_top_k_grad(
    logits_TE: Tensor, normalizes: bool, grad_TK: Tensor, ids_TK: Tensor, out_TE: Tensor
) -> None:
    given = grad_TK.contiguous(), ids_TK, out_TE, normalizes
    _launch(_softmax_top_k_grad, logits_TE, ids_TK.shape[1], *given)
