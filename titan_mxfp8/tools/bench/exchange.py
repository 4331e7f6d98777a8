"""The token exchange of a forward pass. Experts return their input, untimed.

On one device nothing travels: a rank takes the rows that it sends for those that it receives, which
are as many on average. Under torchrun the job's ranks form one group, and the exchange is real.
exchange/all_to_all.py explains the shape suffixes.
"""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torchtitan.distributed.expert_parallel import ExpertParallel
from torchtitan.models.moe import utils as moe_utils
from torchtitan.models.moe.moe import TokenReorderer

from titan_mxfp8.backends import select
from titan_mxfp8.backends.reference import routed
from titan_mxfp8.exchange import peers, pieces
from titan_mxfp8.exchange.interface import Columns, Piece, Replies, Terms, Visitors
from titan_mxfp8.exchange.nodes import make_node_groups, ranks_per_node
from titan_mxfp8.exchange.peers import Needs
from titan_mxfp8.exchange.planning import plan
from titan_mxfp8.exchange.window import NoPeerMemory
from titan_mxfp8.exchange.wire import Wire
from titan_mxfp8.formats import TiedRows
from titan_mxfp8.hosts.titan import cpu

from .section import CAST_TOLERANCE, LAYERS, OURS, Row, Settings, Shape, race, relative_error
from .training import normal

RANKS = 8  # that one device stands for
CALLS = 25  # in a step of a real exchange on GPUs
FinalSum = Callable[[], Tensor]
Step = Callable[[], FinalSum]  # does everything before the sum of each token's replies


def _experts(E: int) -> Callable[[Visitors], Replies]:
    """Sorts the visitors' slots, and sums each one's rows. Only the first call makes those."""
    made: dict[Columns | None, Tensor] = {}

    def serve(visitors: Visitors) -> Replies:
        tokens_VD, scores_VK, ids_VK, slots = visitors
        assert isinstance(tokens_VD, TiedRows) and scores_VK is not None and ids_VK is not None
        backend = select(ids_VK.device)
        routing = backend.route(ids_VK, E, slots)

        def replies(piece: Piece) -> Tensor:
            columns, dtype, outbox_VN = piece
            if columns not in made:
                assert routing.offs_E is not None and routing.slot_R is not None
                used = routing._replace(slot_R=routing.slot_R[: routing.offs_E[-1]])
                rows_RN = pieces.of(routed(tokens_VD, used, gather=True), columns)
                made[columns] = (rows_RN * scores_VK.flatten()[used.slot_R, None]).bfloat16()
            return backend.combine(made[columns], routing, dtype, into_TD=outbox_VN)

        return replies

    return serve


def _ours(x_TD: Tensor, scores_TK: Tensor, ids_TK: Tensor, E: int, P: int) -> Step:
    (T, K), backend = ids_TK.shape, select(x_TD.device)
    wire, serve = Wire(x_TD.shape[1], extras=2 * K), _experts(E)

    def step() -> FinalSum:
        counts_P2 = ids_TK.new_zeros(P, 2, dtype=torch.int32)
        routing = backend.route(backend.destinations(ids_TK, E, counts_P2), P, T * K)
        row_TK = routing.row_TK
        assert row_TK is not None
        sent, slots = map(sum, counts_P2.T.tolist())
        bytes_SW = wire.empty(sent, x_TD.device)
        tokens_VD = TiedRows(*wire.mxfp8_of(bytes_SW))  # the GEMM gathers from these
        backend.quantize_into(x_TD, row_TK, tokens_VD)
        backend.write_choices(scores_TK, ids_TK, row_TK, E, wire.extras_of(bytes_SW))
        replies_SD = serve(Visitors(tokens_VD, *wire.choices_of(bytes_SW), slots))(Piece(None))
        return partial(backend.combine, replies_SD, routing, x_TD.dtype)

    return step


def _ours_across(
    x_TD: Tensor, scores_TK: Tensor, ids_TK: Tensor, E: int, mesh: DeviceMesh, needs: Needs | None
) -> Step:
    terms, serve = Terms(x_TD.shape[1], ids_TK.shape[1], E, True, False, False, False), _experts(E)

    def step() -> FinalSum:
        exchange = plan(ids_TK, terms, mesh.get_group(), "auto", needs)
        visitors = exchange.dispatch(x_TD, scores_TK)()
        return exchange.combine(serve(visitors), x_TD.dtype)

    return step


def _stock(
    x_TD: Tensor, scores_TK: Tensor, ids_TK: Tensor, E: int, P: int, mesh: DeviceMesh | None = None
) -> Step:
    """The steps of TorchTitan's `MoE.forward` and `ExpertParallel`, which it never compiles."""
    (T, K), D = ids_TK.shape, x_TD.shape[1]
    reorder, style, experts = TokenReorderer(E * P, K), ExpertParallel(), nn.Identity()

    def final_sum(rows_RD: Tensor, slot_R: Tensor) -> Tensor:
        unsorted_RD = torch.zeros_like(rows_RD)
        unsorted_RD[slot_R] = rows_RD
        return torch.bmm(scores_TK[:, None], unsorted_RD.view(T, K, D).float()).to(x_TD.dtype)[:, 0]

    def step() -> FinalSum:
        _, slot_R, counts = reorder(scores_TK, ids_TK)
        rows_RD = x_TD[slot_R // K]
        if mesh is not None:
            rows_RD, _ = style._token_dispatch(experts, (rows_RD, counts), mesh)
            return partial(final_sum, style._token_combine(experts, rows_RD, mesh), slot_R)
        counts.view(P, E).sum(1).tolist()  # the splits of the all-to-all
        shape, rows_RD, order, _ = moe_utils._permute(rows_RD, counts, P, E)
        return partial(final_sum, moe_utils._unpermute(rows_RD, shape, order), slot_R)

    return step


def _with_final_sum(build: Callable[[], Step], calls: int = 1) -> Step:
    before = build()

    def step() -> FinalSum:
        for _ in range(calls):
            out_TD = before()()
        return lambda: out_TD

    return step


def _inputs(
    device: torch.device, shape: Shape
) -> tuple[tuple[Tensor, Tensor, Tensor], Callable[[FinalSum], float]]:
    """Tokens, scores and ids, and the error of a result."""
    x_TD = normal(device, shape.tokens, shape.dim)
    logits = torch.randn(shape.tokens, shape.experts, device=device)
    scores_TK, ids_TK = logits.softmax(1).topk(shape.top_k)
    expected = x_TD * scores_TK.sum(1, keepdim=True)
    return (x_TD, scores_TK, ids_TK), lambda final_sum: relative_error([final_sum()], [expected])


def _alone(settings: Settings, shape: Shape) -> Iterator[Row]:
    P, (tensors, error) = math.gcd(RANKS, shape.experts), _inputs(settings.device, shape)
    inputs = *tensors, shape.experts // P, P
    arms = {OURS: partial(_ours, *inputs), "stock": partial(_stock, *inputs)}
    whole = {name: partial(_with_final_sum, build) for name, build in arms.items()}
    case = f"{shape.name}, EP {P}"
    yield from race(settings, case, arms, error, tolerance=CAST_TOLERANCE)
    yield from race(settings, f"{case}, with the final sum", whole, error, tolerance=CAST_TOLERANCE)


def _across(settings: Settings, shape: Shape, mesh: DeviceMesh) -> Iterator[Row]:
    """All ranks must make the same calls, so no rank's own clock or error may decide on them."""
    P, device = mesh.size(), settings.device
    E, calls = -(-shape.experts // P), CALLS if settings.seconds and device.type == "cuda" else 1
    tensors, own_error = _inputs(device, shape._replace(experts=E * P))

    def error(final_sum: FinalSum) -> float:
        worst = torch.tensor(own_error(final_sum), device=device).nan_to_num(math.inf)
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        return worst.item()

    ours, stock = partial(_ours_across, *tensors, E, mesh), partial(_stock, *tensors, E, P, mesh)
    arms = {OURS: partial(ours, None), "stock": stock}
    with suppress(NoPeerMemory):
        peers.check(mesh.get_group(), device, "auto")
        arms["ours, by peer memory"] = partial(ours, Needs(shape.tokens, 0))
    nodes = f"{ranks_per_node(mesh.get_group(), device)} a node"
    yield from race(
        replace(settings, seconds=0),
        f"{shape.name}, {E * P} experts, over the wire to {P} ranks, {nodes}",
        {name: partial(_with_final_sum, build, calls) for name, build in arms.items()},
        error,
        tolerance=CAST_TOLERANCE,
        figures=lambda step, ms: {"ms": ms / calls},
    )


def run(settings: Settings) -> Iterator[Row]:
    shapes, ranks = settings.shapes or LAYERS, int(os.environ.get("WORLD_SIZE", "1"))
    if settings.device.type == "cpu":
        cpu.enable()
    if ranks == 1:
        for shape in shapes:
            yield from _alone(settings, shape)
        return
    if settings.device.type == "cuda":
        settings = replace(settings, device=torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        torch.cuda.set_device(settings.device)
    mesh = init_device_mesh(settings.device.type, (ranks,))
    make_node_groups(mesh.get_group(), settings.device)
    torch.manual_seed(mesh.get_rank())
    for shape in shapes:
        yield from _across(settings, shape, mesh)
