"""Peer memory against the all-to-all, whose bits it must have, and against one process."""

import logging
import os
import random
import time
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.oracle import GPT_OSS, assert_same, layer_inputs, with_grads
from tests.parallel.harness import run_cases, run_nccl_world
from tests.parallel.shared_window import SharedWindow, share_memory
from tests.parallel.test_by_node import on_nodes
from tests.parallel.test_dispatch import (
    BOTH,
    WIRES,
    assert_same_as_one_process,
    host_syncs,
    layer,
    my_inputs,
    my_share,
)
from tests.titan.test_converter import checkpointing, degrees
from tests.worlds import losses, run_world, tiny_trainer
from titan_mxfp8 import Activation
from titan_mxfp8.exchange import peers, pieces, planning
from titan_mxfp8.exchange.window import NoPeerMemory, Window
from titan_mxfp8.hosts.titan import exchange, graphs
from titan_mxfp8.hosts.titan.stopwatch import Stopwatch
from titan_mxfp8.layer.experts import Weights, apply_experts
from titan_mxfp8.layer.options import Options
from titan_mxfp8.nn import trial
from titan_mxfp8.ops import stages
from titan_mxfp8.tools.bench.section import Settings, Shape


def by_peers(**options):
    return layer(Options(exchange="peer_memory", **options), dist.group.WORLD)


def by_all_to_all(**options):
    return layer(Options(**options), dist.group.WORLD)


def assert_right(inputs, counts, **options):
    state = torch.get_rng_state(), torch.cuda.get_rng_state() if inputs[0].is_cuda else None
    expected = assert_same_as_one_process(inputs, counts, **options)
    torch.set_rng_state(state[0])
    if inputs[0].is_cuda:
        torch.cuda.set_rng_state(state[1])
    actual = assert_same_as_one_process(inputs, counts, exchange="peer_memory", **options)
    assert_same(actual, expected)


def random_shapes(device, trials):
    """Token counts change from call to call, so the window also has to grow."""
    choose, P = random.Random(0), dist.get_world_size()
    for _ in range(trials):
        counts, E = [choose.choice([0, 1, 33, 70]) for _ in range(P)], P * choose.randint(1, 4)
        D, K = 32 * choose.choice([1, 3, 9, 137]), choose.randint(1, E)
        options = {"dispatch": choose.choice(WIRES), "score_before_experts": choose.choice(BOTH)}
        assert_right(layer_inputs(device, T=sum(counts), D=D, H=32, E=E, K=K), counts, **options)


def the_worst_routings(device):
    P = dist.get_world_size()
    inputs = layer_inputs(device, T=640 * P, D=32, H=32, E=2 * P)
    inputs[2] = torch.tensor([1, 0], dtype=torch.int32, device=device).expand(640 * P, 2)
    assert_right(inputs, [640] * P)  # every token of every rank, to rank 0
    assert_right(layer_inputs(device, T=0, E=2 * P), [0] * P)
    assert_right(layer_inputs(device, T=50, E=P, K=1), [50] + [0] * (P - 1), most_tokens=200)


def gpt_oss(device, dispatch):
    P = dist.get_world_size()
    x, scores, ids, gate, up, down = layer_inputs(device, T=32 * P, E=2 * P, K=3)
    biases = [torch.randn(2 * P, width, device=device).bfloat16() for width in (192, 64)]
    inputs = my_share([x, scores, ids, torch.cat([gate, up], 1), None, down, *biases], [32] * P)
    options = {"activation": Activation(limit=7.0, **GPT_OSS), "dispatch": dispatch}
    ours, theirs = (with_grads(f(**options), inputs, inputs[0]) for f in (by_peers, by_all_to_all))
    assert_same(ours, theirs)


def a_batch_beyond_the_bound_goes_by_all_to_all(device):
    inputs = my_inputs(device)
    with mock.patch.object(planning, "_say_once") as say:
        assert torch.equal(by_peers(most_tokens=31)(*inputs), by_all_to_all()(*inputs))
    say.assert_called_once_with(31)


def a_recomputation_that_stops_during_the_reply_waits_for_it(device):
    x, scores, ids, *weights = my_inputs(device)
    given, share, waits = (Weights(*weights), Options(exchange="peer_memory")), Window.share, []

    def watched(*arguments):
        waits.append(mock.Mock(wraps=share(*arguments)))
        return waits[-1]

    def block(x):
        other = []
        during = None, lambda: other.append(x.sin())
        return apply_experts(x, scores, ids, *given, dist.group.WORLD, *during) + other[0]

    with mock.patch.object(Window, "share", watched):
        checkpoint(block, x.requires_grad_(), use_reentrant=False).sum().backward()
    assert [wait.call_count for wait in waits] == [1] * 6


def no_padded_rows_are_kept(device):
    x, *rest = my_inputs(device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        by_peers()(x.requires_grad_(), *rest)
    rows = x.shape[0] * dist.get_world_size() * rest[1].shape[1]
    assert [t.shape for t in saved if len(t) == rows] == [(rows,)]  # the slot of each


def each_checkpointing(device):
    def two_layers(across, x, *rest):
        return across(across(x.sin(), *rest), *rest)

    inputs = my_inputs(device)
    expected = with_grads(partial(two_layers, by_all_to_all()), inputs, inputs[0])
    for kept in ([], [stages.project.op, torch.ops.aten.sin.default]):
        contexts = partial(create_selective_checkpoint_contexts, kept)
        block = partial(
            checkpoint, two_layers, by_peers(), use_reentrant=False, context_fn=contexts
        )
        assert_same(with_grads(block, inputs, inputs[0]), expected)


def no_host_sync(device, most_tokens):
    x, *rest = my_inputs(device)
    across = partial(by_peers(most_tokens=most_tokens), x.requires_grad_(), *rest)
    checkpoint(across, use_reentrant=False).sum().backward()  # opens the window
    with host_syncs(device) as syncs:
        checkpoint(across, use_reentrant=False).sum().backward()
        assert syncs() == 0


def a_graph_replays_with_new_routing(device):
    across, inputs = by_peers(), [t.clone() for t in my_inputs(device)]
    with_grads(across, inputs, inputs[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = with_grads(across, inputs, inputs[0])
    for _ in range(3):
        for old, new in zip(inputs, my_inputs(device), strict=True):
            old.copy_(new)
        graph.replay()
        assert_same(results, with_grads(across, inputs, inputs[0]))
        assert_same(results, with_grads(by_all_to_all(), inputs, inputs[0]))
        peers.close(dist.group.WORLD)  # the next call opens another window


def a_graph_and_what_follows_it_start_with_a_barrier(device):
    across, inputs = by_peers(most_tokens=32), my_inputs(device)
    peers.close(dist.group.WORLD)
    across(*inputs)

    def barriers(capture):
        """In two layers' forward passes, which have four transfers."""
        with (
            mock.patch.object(Window, "_capture", return_value=capture),
            mock.patch.object(Window, "_meet", autospec=True, side_effect=Window._meet) as meet,
        ):
            across(across(*inputs), *inputs[1:])
        return meet.call_count

    assert list(map(barriers, [None, 1, 1, 2, None, None])) == [4, 5, 4, 5, 8, 8]
    peers.close(dist.group.WORLD)


def refusals(device):
    x, scores, ids, *weights = inputs = my_inputs(device)
    odd = [x, scores[:, :1], ids[:, :1], *weights]
    with pytest.raises(ValueError, match=r"must agree on top k, but by rank it is \[2, 1"):
        by_peers()(*(odd if dist.get_rank() == 1 else inputs))
    with torch.inference_mode():
        expected = by_peers(most_tokens=1000)(*inputs)  # in a new window
    assert torch.equal(by_peers(most_tokens=1000)(*inputs), expected)


def too_large(device):
    with pytest.raises(NoPeerMemory, match=r"it needs [\d.]+ GiB .* rank 0 has [\d.]+ GiB free"):
        by_peers(most_tokens=2**26)(*my_inputs(device))


def test_on_four_ranks(device):
    on_gpu = device.type == "cuda"
    cases = [
        (share_memory,),
        (random_shapes, 8),
        (the_worst_routings,),
        *[(gpt_oss, wire) for wire in WIRES],
        (a_batch_beyond_the_bound_goes_by_all_to_all,),
        (a_recomputation_that_stops_during_the_reply_waits_for_it,),
        (no_padded_rows_are_kept,),
        (each_checkpointing,),
        *[(no_host_sync, most) for most in (None, 64)],
        (a_graph_and_what_follows_it_start_with_a_barrier,),
        *[(a_graph_replays_with_new_routing,), (too_large,)] * on_gpu,
        (refusals,),
    ]
    run_cases(4, device, cases)


def steps_with_delays(device, steps):
    """Each rank lags on its own. Some steps skip transfers, so outboxes come in any order."""
    together, alone = random.Random(0), random.Random(dist.get_rank())
    batches = [my_inputs(device) for _ in range(5)]
    expected = [with_grads(by_all_to_all(), inputs, inputs[0]) for inputs in batches]
    across, read, wrong = by_peers(most_tokens=32), peers.Window._read, 0

    def lag():
        if alone.random() < 0.3:
            seconds = alone.random() * 0.003
            torch.cuda._sleep(int(seconds * 1.5e9)) if device == "cuda" else time.sleep(seconds)

    with (
        mock.patch.object(peers.Window, "_read", lambda *given: (lag(), read(*given))),
        mock.patch.multiple(pieces, STEP=32, FOR_PEERS=1),
    ):
        for _ in range(steps):
            index, is_frozen, recomputes = together.randrange(5), *together.choices(BOTH, k=2)
            x, scores, ids, *weights = (t.detach() for t in batches[index])
            leaves = [weights[2]] if is_frozen else [x, scores, *weights]
            run = partial(across, x, scores, ids, *weights)
            for leaf in leaves:
                leaf.requires_grad_()
            lag()
            out = checkpoint(run, use_reentrant=False) if recomputes else run()
            lag()
            actual = out, *torch.autograd.grad(out, leaves, x)
            right = expected[index][0], *expected[index][-len(leaves) :]
            wrong += sum((a != b).sum() for a, b in zip(actual, right, strict=True))
    assert wrong == 0


def test_the_same_bits_whoever_lags(device):
    # Ranks that share a GPU take turns on it, so each one more slows every barrier.
    ranks, steps = (2, 1000) if device.type == "cuda" else (4, 100)
    run_cases(ranks, device, [(share_memory,), (steps_with_delays, steps)])


def one_rank_dies():
    inputs, across = my_inputs("cuda"), by_peers(most_tokens=32)
    across(*inputs)
    torch.cuda.synchronize()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match="CUDA"):
        across(*inputs)
        torch.cuda.synchronize()
    os._exit(7)


@pytest.mark.gpu
def test_when_a_rank_dies_the_others_end():
    with pytest.raises(torch.multiprocessing.ProcessExitedException, match="exit code 7"):
        run_nccl_world(2, one_rank_dies)


def missing(device):
    with pytest.raises(
        NoPeerMemory, match=r'"peer_memory", but peer memory needs GPUs. Use "auto"'
    ):
        by_peers()(*my_inputs(device))
    on_nodes(device, 1, 1)
    with pytest.raises(NoPeerMemory, match="the expert-parallel group spans nodes"):
        by_peers()(*my_inputs(device))


def test_asking_for_it_where_it_is_missing_is_an_error():
    run_cases(2, torch.device("cpu"), [(missing,)])


def benched(device):
    from titan_mxfp8.tools.bench.exchange import run

    with mock.patch.multiple(pieces, STEP=32, FOR_PEERS=1):
        rows = list(run(Settings(torch.device(device), 0, [Shape("small", 96, 64, 96, 6, 3)])))
    assert len(rows) == 3 and all(row["ms"] > 0 and row["error"] < 0.03 for row in rows), rows


def test_bench_times_it(device):
    run_cases(2, device, [(share_memory,), (benched,)])


def trained(*options):
    """The losses, the exchange at the end, and what was logged of it."""
    exchange.logger.setLevel(logging.INFO)
    trainer = tiny_trainer(*options)
    with mock.patch.object(exchange.logger, "info") as info:
        run = list(losses(trainer).values())
    modules = [module for part in trainer.model_parts for module in part.modules()]
    used = {module.options.exchange for module in modules if hasattr(module, "ep_mesh")}
    return run, *used, " ".join(call.args[0] for call in info.mock_calls)


def steps_take(*milliseconds):
    """Each stopwatch in turn reads one of these."""
    return mock.patch.object(Stopwatch, "milliseconds", side_effect=[[ms] for ms in milliseconds])


def auto_chooses(device):
    share_memory(device)
    job = *degrees(ep=2), "--training.steps=6"
    expected, *_ = trained(*job, "--mxfp8.exchange=all_to_all")
    with steps_take(20, 10):
        run, used, log = trained(*job)
    assert (run, used) == (expected, "peer_memory")
    assert log.endswith("memory: a step takes 10 ms through peer memory, and 20 ms by all-to-all")

    with steps_take(20, 30 if dist.get_rank() == 3 else 10):  # the slowest rank decides for all
        run, used, log = trained(*job)
    assert (run, used) == (expected, "all_to_all")
    assert "by all-to-all: a step takes 30 ms through" in log


def auto_passes_its_check_under_any_layout(device):
    for job in (degrees(tp=2, ep=4), degrees(tp=2, ep=2, etp=2), degrees(dp=2, ep=2)):
        assert trained(*job)[1] == "peer_memory"  # for the steps that would come next


def auto_refuses(device):
    def damaged(window, read, traffic):
        if dist.get_rank() == 3:
            for outboxes in window.outboxes:
                outboxes.each[1][:32] = 0
        read()

    job = degrees(ep=2)
    with mock.patch.object(SharedWindow, "_read", damaged):  # in one of the two groups
        _, used, log = trained(*job)
    assert used == "all_to_all" and log.endswith("its results differ from the all-to-all's")
    assert "keep_gemms" in trained(*job, "--mxfp8.keep_gemms", "--training.steps=1")[2]
    with mock.patch.object(exchange, "data"):  # so that the job's loader seems another
        assert "this loader's batches" in trained(*job, "--training.steps=1")[2]
    with mock.patch.object(peers, "Window", Window):
        peers._known.clear()
        assert trained(*job)[2] == "MXFP8 exchanges tokens by all-to-all: peer memory needs GPUs"


def auto_leaves_room_for_the_optimizer_beside_a_graph(device):
    def reserve(*options, why_no_graph=None):
        with mock.patch.object(graphs, "_why_not", return_value=why_no_graph):
            trainer = tiny_trainer(*degrees(ep=2), *options)
        with mock.patch.object(exchange, "check_peer_memory") as check:
            losses(trainer)
        shards = [p.to_local().nbytes for p in trainer.model_parts[0].parameters()]
        return check.call_args.args[-1] / sum(shards)

    graph, foreach = "--training.cuda_graph", "--optimizer.implementation=foreach"
    assert [reserve(graph, foreach), reserve(graph), reserve(foreach)] == [1, 0, 0]
    assert reserve(graph, foreach, why_no_graph="it does not serve DDP") == 0


def auto_leaves_a_full_gpu_alone(device):
    with mock.patch.object(trial, "MARGIN", 2**40):
        _, used, log = trained(*degrees(ep=2))
    assert used == "all_to_all" and log.endswith("rank 0 has 0.0 GiB free")


def test_auto(device):
    on_a_cpu = [
        (auto_passes_its_check_under_any_layout,),
        (auto_leaves_room_for_the_optimizer_beside_a_graph,),
        (auto_refuses,),
    ]
    more = on_a_cpu if device.type == "cpu" else [(auto_leaves_a_full_gpu_alone,)]
    run_cases(4, device, [(auto_chooses,), *more])


def composes():
    share_memory()
    zero_bubble = "--parallelism.pipeline_parallel_schedule=InterleavedZeroBubble"
    validation = "--validation.enable", "--validation.steps=1", "--validation.local_batch_size=4"
    for job in (
        [*degrees(tp=2, ep=4), *checkpointing("selective", "op"), *validation],
        [*degrees(tp=2, ep=2, etp=2), *checkpointing("full")],
        [
            *degrees(pp=2, ep=2),
            zero_bubble,
            "--model_args.n_layers=4",
            "--training.local_batch_size=4",
        ],
    ):
        with mock.patch.object(planning, "post_for", wraps=planning.post_for) as posts:
            ours, theirs = (
                trained(*job, "--training.steps=2", f"--mxfp8.exchange={name}")
                for name in ("peer_memory", "all_to_all")
            )
        assert (ours[0], ours[1]) == (theirs[0], "peer_memory")
        tokens, bounds = zip(*(call.args[:3:2] for call in posts.mock_calls), strict=True)
        assert {needs.most_tokens for needs in bounds} == {max(tokens)}


def test_it_composes_with_tensor_and_pipeline_parallelism():
    run_world(4, composes)
