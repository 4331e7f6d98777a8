"""Checks peer memory against the all-to-all, on a layer like the model's and on the job's ranks.

T tokens, K experts per token, E experts of a rank, D model width, H hidden width.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..exchange import peers
from ..exchange.interface import Terms
from ..exchange.window import refuse_together
from ..formats import BLOCK
from ..layer.experts import Weights, apply_experts
from ..layer.options import Options

MARGIN = peers.GIB  # of memory, for fragments


class Layer(NamedTuple):
    K: int
    E: int
    D: int
    H: int
    is_biased: bool
    not_recomputed: int  # how many of the model's layers keep their tensors for the backward pass


def _weights(layer: Layer, make: Callable[..., Tensor]) -> Weights:
    _, E, D, H, is_biased, _ = layer
    biases = (make(E, 2 * H), make(E, D)) if is_biased else (None, None)
    return Weights(make(E, 2 * H, D), None, make(E, D, H), *biases)


def _shortage(
    layer: Layer, options: Options, ranks: int, device: torch.device, reserve: int
) -> str | None:
    """The allocator has kept all that a step ever held at once, so the rest of the GPU is spare."""
    if device.type != "cuda":
        return None
    T, (K, E, D, H, _, not_recomputed) = options.most_tokens or 0, layer
    sizes = peers.sizes_for(T, Terms(D, K, E, options.dispatch == "mxfp8", True, True, True), ranks)
    needs = peers.Needs(T, _weights(layer, partial(torch.empty, device="meta")).scratch_per_row())
    # Such a layer keeps padded visitors, and no pre-activations.
    kept = not_recomputed * T * max(ranks * sizes.wire.row_bytes - 4 * K * H, 0)
    given_back = torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    spare = torch.cuda.mem_get_info(device)[0] - given_back - reserve - MARGIN
    # In segments of a fixed size, tensors that stay may split the blocks that the scratch needs.
    copies = 1 if any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot()) else 2
    return peers.shortage(sum(sizes.outboxes()) + copies * needs.bytes(sizes) + kept, max(spare, 0))


def _step(
    layer: Layer, options: Options, group: dist.ProcessGroup, device: torch.device
) -> Callable[[str], list[Tensor]]:
    """Forward and backward through the named exchange. It leaves the job's random numbers alone."""
    generator = torch.Generator(device).manual_seed(group.rank())
    normal = partial(torch.randn, device=device, generator=generator)

    def leaf(*shape: int) -> Tensor:
        return normal(*shape, dtype=torch.bfloat16).div_(layer.D**0.5).requires_grad_()

    x_TD, weights = leaf(options.most_tokens or 0, layer.D), _weights(layer, leaf)
    scores_TK, ids_TK = normal(len(x_TD), layer.E * group.size()).softmax(1).topk(layer.K)
    leaves = [x_TD, scores_TK.requires_grad_(), *(w for w in weights[:5] if w is not None)]

    @torch.enable_grad()
    def step(exchange: str) -> list[Tensor]:
        own = options._replace(exchange=exchange)
        out_TD = apply_experts(x_TD, scores_TK, ids_TK, weights, own, group)
        return [out_TD, *torch.autograd.grad(out_TD, leaves, x_TD)]

    return step


def check_peer_memory(
    layer: Layer, options: Options, group: dist.ProcessGroup, device: torch.device, reserve: int
) -> None:
    """Raises `NoPeerMemory` unless it is right, and fits with `reserve` bytes to spare.

    A collective, for the end of a step.
    """
    peers.check(group, device, options.backend)
    refuse_together(_shortage(layer, options, group.size(), device, reserve), group)
    # What travels does not depend on the hidden width, and the model's would cost memory.
    step = _step(layer._replace(H=BLOCK), options, group, device)
    is_same = all(map(torch.equal, step("all_to_all"), step("peer_memory")))
    refuse_together(None if is_same else "its results differ from the all-to-all's", group)
