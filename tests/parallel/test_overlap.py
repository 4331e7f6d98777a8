"""What runs beside the wire: replies in pieces, and parts of the backward pass."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.oracle import GPT_OSS, assert_same, layer_inputs, with_grads
from tests.parallel.harness import Traffic, run_cases
from tests.parallel.shared_window import share_memory
from tests.parallel.test_by_node import on_nodes, trained
from tests.parallel.test_dispatch import (
    BOTH,
    assert_same_as_one_process,
    layer,
    my_inputs,
    my_share,
)
from tests.titan.test_converter import checkpointing, degrees
from tests.worlds import run_world
from titan_mxfp8 import Activation
from titan_mxfp8.backends import replay, select
from titan_mxfp8.exchange import pieces
from titan_mxfp8.exchange.interface import Piece
from titan_mxfp8.layer import passes
from titan_mxfp8.layer.experts import Weights, apply_experts
from titan_mxfp8.layer.options import Options
from titan_mxfp8.ops import stages
from titan_mxfp8.weights.projection import Policy

D = 160


def in_pieces(least_bytes=1):
    return mock.patch.multiple(pieces, STEP=32, FOR_PEERS=least_bytes, FOR_NCCL=least_bytes)


@contextmanager
def cuts():
    """The columns that the forward pass is asked for."""
    asked, down = [], passes.down

    def spy(*arguments):
        assert isinstance(arguments[-1], Piece)
        asked.append(arguments[-1].columns)
        return down(*arguments)

    with mock.patch.object(passes, "down", spy):
        yield asked


def pieces_match_one_process_and_change_no_bit(device, exchange, expected):
    for counts, keeps in ([40, 0, 7, 33], True), ([16] * 4, False):
        inputs, runs = layer_inputs(device, T=sum(counts), D=D, E=8, K=3), []
        options = {"exchange": exchange, "policy": Policy(keep_casts=keeps)}
        for least_bytes in (2**40, 1):
            torch.manual_seed(1)
            with in_pieces(least_bytes), cuts() as asked:
                runs.append(assert_same_as_one_process(inputs, counts, **options))
        assert asked == [None, *expected]  # one process, then this rank
        assert_same(*runs)


def biases_and_transposed_weights(device, exchange):
    x, scores, ids, gate, up, down = layer_inputs(device, T=64, D=D, E=8, K=3)
    biases = [torch.randn(8, width, device=device).bfloat16() for width in (192, D)]
    matrices = [w.mT.contiguous() for w in (torch.cat([gate, up], 1), down)]
    inputs = my_share([x, scores, ids, matrices[0], None, matrices[1], *biases], [16] * 4)
    options = Options(Activation(limit=7.0, **GPT_OSS), exchange=exchange, policy=Policy(False))

    def across(x, scores, ids, *weights):
        weights = Weights(*weights, interleaved=True, flipped=True)
        return apply_experts(x, scores, ids, weights, options, dist.group.WORLD)

    whole = with_grads(across, inputs, inputs[0])
    with in_pieces():
        assert_same(with_grads(across, inputs, inputs[0]), whole)


def a_piece_travels_while_the_next_is_computed(device):
    inputs = my_share(layer_inputs(device, T=64, D=D, E=8, K=3), [16] * 4)
    with in_pieces(), Traffic() as traffic:
        layer(Options(), dist.group.WORLD)(*inputs)
    ops = [op for op in traffic.ops if op in ("down", "alltoall_base_")]
    assert ops[-6:] == ["down", "alltoall_base_"] * 3


def the_largest_batch_decides_for_all(device):
    counts = [200, 1, 1, 1]
    inputs = layer_inputs(device, T=sum(counts), D=D, E=8, K=3)
    with in_pieces(200 * 3 * D), cuts() as asked:
        assert_same_as_one_process(inputs, counts)
    assert asked == [None, (0, 64), (64, D)]


def a_recomputation_starts_the_backward_pass(device, exchange):
    def block(x, *rest):
        return layer(Options(exchange=exchange), dist.group.WORLD)(x.sin(), *rest)

    inputs, backend = my_inputs(device), select(torch.device(device))
    expected = with_grads(block, inputs, inputs[0])
    for by_op in BOTH:
        kept = [torch.ops._c10d_functional.all_to_all_single.default, stages.project.op]
        contexts = (
            {"context_fn": partial(create_selective_checkpoint_contexts, kept)} if by_op else {}
        )
        recomputed = partial(checkpoint, block, use_reentrant=False, **contexts)
        calls = mock.Mock()
        calls.attach_mock(mock.Mock(wraps=passes.row_grads), "row_grads")
        calls.attach_mock(mock.Mock(wraps=passes.receive), "receive")
        with (
            mock.patch.multiple(passes, row_grads=calls.row_grads, receive=calls.receive),
            mock.patch.object(backend, "matmul", wraps=backend.matmul) as gemms,
            replay.paused(),
        ):
            assert_same(with_grads(recomputed, inputs, inputs[0]), expected)
        assert [call[0] for call in calls.mock_calls] == ["receive", "row_grads", "receive"]
        assert gemms.call_count == 5 - (by_op and exchange == "all_to_all")


def a_dense_ffn_has_nothing_to_overlap(device):
    x, _, _, *weights = my_inputs(device)

    def ffn(group, x, *weights):
        return apply_experts(x, None, None, Weights(*weights), Options(), group, lambda: None)

    inputs = [x, *(weight[0] for weight in weights)]
    recomputed = partial(checkpoint, ffn, dist.group.WORLD, use_reentrant=False)
    assert_same(with_grads(recomputed, inputs, x), with_grads(partial(ffn, None), inputs, x))


def the_shared_experts_go_back_before_the_wait(device):
    def with_shared(is_inside, x, scores, ids, *weights):
        shared, given = [], (x, scores, ids, Weights(*weights), Options(), dist.group.WORLD)
        if is_inside:
            return apply_experts(*given, lambda: shared.append(x.tanh())) + shared[0]
        return x.tanh() + apply_experts(*given)

    inputs = my_inputs(device)
    expected = with_grads(partial(with_shared, False), inputs, inputs[0])
    for wrap in (partial, partial(partial, checkpoint, use_reentrant=False)):
        with Traffic() as traffic:
            assert_same(with_grads(wrap(with_shared, True), inputs, inputs[0]), expected)
        ops = [op for op in traffic.ops if op in ("weight_grad", "tanh_backward", "gather")]
        assert ops[-3:] == ["weight_grad", "tanh_backward", "gather"]  # of the scores' replies

    x, scores, ids, *weights = (t.detach() for t in inputs)
    out = with_shared(
        True, x.requires_grad_(), scores, ids, *weights[:2], weights[2].requires_grad_()
    )
    for leaf, right in (weights[2], expected[-1]), (x, expected[1]):  # the first never waits
        assert_same(torch.autograd.grad(out, leaf, x, retain_graph=True), [right])


def test_on_four_ranks(device):
    thirds = [(0, 64), (64, 96), (96, D)]

    def each(exchange, expected):
        return [
            (pieces_match_one_process_and_change_no_bit, exchange, expected),
            (biases_and_transposed_weights, exchange),
            (a_recomputation_starts_the_backward_pass, exchange),
        ]

    cases = [
        (share_memory,),
        *each("peer_memory", thirds),
        *each("all_to_all", thirds),
        (a_piece_travels_while_the_next_is_computed,),
        (the_largest_batch_decides_for_all,),
        (a_dense_ffn_has_nothing_to_overlap,),
        (the_shared_experts_go_back_before_the_wait,),
        (on_nodes, 2, 2),
        (the_shared_experts_go_back_before_the_wait,),
        *each("all_to_all", [(0, 32), (32, 64), (64, D)]),
    ]
    run_cases(4, device, cases)


def whole_and_in_pieces():
    job = *degrees(ep=4), *checkpointing("selective", "op"), "--model_args.dim=128"
    whole = trained(2, *job)
    with in_pieces(), cuts() as asked:
        assert trained(2, *job) == whole
    assert any(asked)


def test_the_trainer_with_weights_that_were_gathered_in_mxfp8():
    run_world(8, whole_and_in_pieces)


def test_small_layers_stay_whole_and_pieces_cover_the_rest():
    for cut in (pieces.for_peers, pieces.for_one_hop, pieces.for_two_hops):
        assert cut(8, 7168) == cut(2**22, 256) == pieces.WHOLE
        for width in range(1024, 8192, 32):
            starts, stops = zip(*cut(2**20, width), strict=True)
            assert (*starts, width) == (0, *stops) and sorted(set(stops)) == list(stops)
