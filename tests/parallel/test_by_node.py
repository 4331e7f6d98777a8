"""The exchange by node. The ranks share one machine, and are told that they do not."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.oracle import assert_same, layer_inputs
from tests.parallel import test_dispatch as cases
from tests.parallel.harness import run_cases
from tests.parallel.test_dispatch import BOTH, WIRES, my_share
from tests.rehearse.test_rehearse import rehearsed
from tests.titan.test_converter import checkpointing, degrees
from tests.worlds import losses, run_world, tiny_trainer
from titan_mxfp8.exchange import nodes
from titan_mxfp8.layer.experts import Weights, apply_experts
from titan_mxfp8.layer.options import Options
from titan_mxfp8.tools.bench.section import Settings, Shape
from titan_mxfp8.tools.rehearse.wire import Wire


def launch_with(**by_rank):
    """Gives each variable its value for this rank. None leaves it out."""
    nodes._known.clear()
    nodes._own_node.clear()
    for name in ("GROUP_RANK", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)
        if name in by_rank and (value := by_rank[name][dist.get_rank()]) is not None:
            os.environ[name] = str(value)


def on_nodes(device, *sizes):
    """As torchrun would have it."""
    node_of = [node for node, size in enumerate(sizes) for _ in range(size)]
    launch_with(GROUP_RANK=node_of, LOCAL_WORLD_SIZE=[sizes[node] for node in node_of])


class Hops(TorchDispatchMode):
    """Notes some ops in order, and the rows that each all-to-all sends to each rank."""

    def __init__(self):
        super().__init__()
        self.sends, self.events = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in ("all_to_all_single", "alltoall_base_"):
            self.sends.append(sends := args[2 if name == "all_to_all_single" else 4])
            is_near = len(sends) == 2 or sends[dist.get_rank() ^ 1]
            self.events.append("near" if is_near else "far")
        elif name in ("sin", "cos", "weight_grad"):
            self.events.append(name)
        return func(*args, **(kwargs or {}))


def matches_one_process_and_repeats(device, before=False, dispatch="mxfp8"):
    counts, runs = [40] * dist.get_world_size(), []
    for _ in range(2):
        torch.manual_seed(0)
        inputs = layer_inputs(device, T=sum(counts), E=12, K=4)
        options = {"score_before_experts": before, "dispatch": dispatch}
        runs.append(cases.assert_same_as_one_process(inputs, counts, **options))
    assert_same(*runs)


def ranks_and_nodes_with_no_tokens(device):
    for counts in ([300, 0, 0, 1], [0, 0, 17, 40], [0] * 4):
        cases.assert_same_as_one_process(layer_inputs(device, T=sum(counts), E=8, K=3), counts)


def a_token_crosses_once_and_other_work_runs_meanwhile(device):
    x, scores, ids, *weights = my_share(layer_inputs(device, T=128, E=8, K=3), [32] * 4)
    layer = Weights(*(w.requires_grad_() for w in weights)), Options(), dist.group.WORLD
    with Hops() as hops:
        out = apply_experts(x.requires_grad_(), scores.requires_grad_(), ids, *layer, x.sin, x.cos)
        out.backward(x)
    forward, backward = "far sin near near far cos", "far near near near far far"
    assert hops.events == f"{forward} {backward} weight_grad weight_grad".split()

    rank, once = dist.get_rank(), [0] * 4
    once[rank % 2 :: 2] = [int((ids // 4 == node).any(1).sum()) for node in range(2)]
    everyone = torch.zeros(4, 4, dtype=torch.int64, device=device)
    dist.all_gather_into_tensor(everyone, everyone.new_tensor([once]))
    replies = everyone[:, rank].tolist()
    far = [sends for sends in hops.sends if any(sends[2:] if rank < 2 else sends[:2])]
    assert far == [once, replies, once, replies, replies]


def the_hop_within_a_node_can_have_its_own_group(device):
    inputs = layer_inputs(device, T=96, E=8, K=3)
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        with Hops() as hops:
            runs.append(cases.assert_same_as_one_process(inputs, [40, 0, 23, 33]))
        nodes.make_node_groups(dist.group.WORLD, device)
    assert_same(*runs)
    assert [len(sends) for sends in hops.sends] == [4, 2, 2, 4, 4, 2, 2, 2, 4, 4]
    on_nodes(device, 2, 2)


def one_hop_where_two_would_gain_nothing(device):
    for sizes, top_k, expected in [([4], 2, 1), ([1] * 4, 2, 1), ([2, 2], 1, 1), ([2, 2], 2, 2)]:
        on_nodes(device, *sizes)
        with Hops() as hops:
            cases.assert_same_as_one_process(layer_inputs(device, T=32, K=top_k), [8] * 4)
        assert len(hops.sends) == 5 * expected


def test_two_nodes_of_two_ranks(device):
    on_any_device = [
        (on_nodes, 2, 2),
        *[(matches_one_process_and_repeats, wire == "bf16", wire) for wire in WIRES],
        (ranks_and_nodes_with_no_tokens,),
        (cases.every_token_to_rank_0,),
        (cases.a_nan_stays_with_its_token,),
        (a_token_crosses_once_and_other_work_runs_meanwhile,),
        (the_hop_within_a_node_can_have_its_own_group,),
        (cases.one_host_sync, True),
        *[(cases.checkpointing, saves, 2) for saves in BOTH],
    ]
    on_a_cpu = [
        (cases.random_shapes, 6),
        (cases.gpt_oss,),
        *[(cases.strided_inputs_and_gradients, wire) for wire in WIRES],
        (cases.frozen_inputs_skip_their_replies, 2),
        (cases.microbatches_in_flight_each_get_their_own_plan,),
        (cases.ranks_that_disagree_all_get_the_error,),
        (cases.a_recomputed_routing_that_differs_is_refused,),
        (one_hop_where_two_would_gain_nothing,),
    ]
    run_cases(4, device, on_any_device + on_a_cpu * (device.type == "cpu"))


def any_layout_is_agreed_on_and_right(device, variables, ranks_per_node):
    launch_with(**variables)
    matches_one_process_and_repeats(device)
    assert nodes.ranks_per_node(dist.group.WORLD, device) == ranks_per_node


def a_group_sees_only_its_own_ranks(device):
    groups = {(0, 1, 2, 3): 4, (2, 3, 4, 5): 2, (0, 2, 4, 5): 2, (1, 2, 3, 4): 1}
    for ranks, ranks_per_node in groups.items():
        on_nodes(device, 4, 2)
        group = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            assert nodes.ranks_per_node(group, device) == ranks_per_node


def test_uneven_nodes_and_unfit_variables():
    layouts = [
        ({"GROUP_RANK": [0, 0, 0, 0, 1, 1], "LOCAL_WORLD_SIZE": [4, 4, 4, 4, 2, 2]}, 2),
        ({"GROUP_RANK": [0, 0, 0, 0, 0, 1], "LOCAL_WORLD_SIZE": [5, 5, 5, 5, 5, 1]}, 1),
        ({"GROUP_RANK": [0, 1, 0, 1, 0, 1]}, 1),
        ({"LOCAL_WORLD_SIZE": [3] * 6}, 3),
        ({"GROUP_RANK": [0, None, 0, 1, 1, 1], "LOCAL_WORLD_SIZE": [3] * 6}, 3),
        ({"LOCAL_WORLD_SIZE": [2, 2, 2, 2, 6, 6]}, 2),
        ({"LOCAL_WORLD_SIZE": [2, 2, None, "two", 0, 10**30]}, 1),
    ]
    checks = [(any_layout_is_agreed_on_and_right, *layout) for layout in layouts]
    run_cases(6, torch.device("cpu"), [*checks, (a_group_sees_only_its_own_ranks,)])


def bench_rows():
    from titan_mxfp8.tools.bench import exchange

    on_nodes("cpu", 2, 2)
    return list(exchange.run(Settings(torch.device("cpu"), 1, [Shape("small", 96, 64, 96, 6, 3)])))


def test_bench_times_the_real_exchange():
    ours, stock = run_world(4, bench_rows)[0]
    assert ours["case"] == "small, 8 experts, over the wire to 4 ranks, 2 a node"
    assert all(row["ms"] > 0 and row["error"] < 0.03 for row in (ours, stock))


def trained(ranks_per_node, *options):
    """The losses and the gradients' norms."""
    on_nodes("cpu", *[ranks_per_node] * (dist.get_world_size() // ranks_per_node))
    trainer = tiny_trainer("--training.steps=2", "--model_args.n_layers=2", *options)
    norms, log = [], trainer.metrics_processor.log
    trainer.metrics_processor.log = lambda *args, **kw: (norms.append(args[3]), log(*args, **kw))
    run = [*losses(trainer).values(), *norms]
    assert list(nodes._known.values()) == [ranks_per_node]
    has_relays = ranks_per_node < trainer.parallel_dims.ep
    assert [group.size() for group in nodes._own_node.values()] == [ranks_per_node] * has_relays
    return run


def each_checkpointing():
    job, modes = degrees(tp=2, ep=4), ([], checkpointing("full"), checkpointing("selective", "op"))
    return trained(4, *job), *[trained(2, *job, *mode) for mode in modes]


def test_the_trainer_with_tp_and_each_checkpointing():
    by_rank, by_node, *checkpointed = run_world(4, each_checkpointing)[0]
    assert by_node == pytest.approx(by_rank, rel=3e-3)
    assert checkpointed == [by_node] * 2


def on_eight_ranks():
    pipeline = [*degrees(pp=2, ep=4), "--model_args.n_dense_layers=0", *checkpointing("selective")]
    return [[trained(size, *job) for size in (4, 2)] for job in (degrees(ep=4), pipeline)]


def test_the_trainer_with_sharded_experts_and_with_a_pipeline():
    for by_rank, by_node in run_world(8, on_eight_ranks)[-1]:
        assert by_node == pytest.approx(by_rank, rel=3e-3)


def test_deepseek_v3_at_ep_64_sends_at_most_0_4_of_stock_s_bytes_between_nodes():
    """At a seventh of its width, where our scores, ids and padding weigh more."""
    T, D = 256, 1024
    moe = {"num_experts": 256, "top_k": 8, "num_expert_groups": 8, "num_limited_groups": 4}
    model = {"dim": D, "moe_inter_dim": 32, "n_layers": 1, "n_dense_layers": 0}
    model |= {f"moe_args.{key}": value for key, value in (moe | {"score_func": "sigmoid"}).items()}
    job = [*(f"--model_args.{key}={value}" for key, value in model.items()), *degrees(ep=64)]
    job += [f"--training.seq_len={T}", "--training.local_batch_size=1"]
    ours, stock = (
        rehearsed(arm, job, 64, Wire(gpus_per_node=8))["bytes"]["all_to_all"]
        for arm in ("mxfp8", "bf16")
    )
    for link in stock:
        print(f"{link}: stock {stock[link] / T:.0f}, ours {ours[link] / T:.0f} bytes a token")
    assert stock["network"] / T == pytest.approx(4 * 8 * 2 * D * 7 / 8, rel=0.03)
    assert 0.35 < ours["network"] / stock["network"] <= 0.40
