"""The layer across ranks against the same layer on one process, which holds every expert."""

import random
import warnings
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.oracle import GPT_OSS, PlainMXFP8, assert_same, error, layer_inputs, moe, with_grads
from tests.parallel.harness import Traffic, run_cases
from tests.worlds import run_world
from titan_mxfp8 import (
    Activation,
    a2a_combine_hp_fwd_mxfp8_bwd,
    a2a_dispatch_mxfp8_fwd_hp_bwd,
    routed_experts,
)
from titan_mxfp8.backends import replay, select
from titan_mxfp8.exchange import counts as counting
from titan_mxfp8.layer.experts import Weights, apply_experts
from titan_mxfp8.layer.options import Options

# Replies are rounded to bf16, once more than on one process.
TOLERANCE = 5e-3


def my_share(tensors, counts):
    """This rank's rows of three per-token tensors, then its experts of the rest."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokens = [t.split(counts)[rank] for t in tensors[:3]]
    return tokens + [None if w is None else w.chunk(ranks)[rank] for w in tensors[3:]]


def my_inputs(device):
    """32 tokens and 2 experts on each rank."""
    ranks = dist.get_world_size()
    return my_share(layer_inputs(device, T=32 * ranks, E=2 * ranks), [32] * ranks)


def layer(options, group=None):
    return lambda x, scores, ids, *w: apply_experts(x, scores, ids, Weights(*w), options, group)


def assert_same_as_one_process(inputs, counts, **options):
    grad = torch.randn_like(inputs[0])
    expected = my_share(with_grads(layer(Options(**options)), inputs, grad), counts)
    actual = with_grads(
        layer(Options(**options), dist.group.WORLD),
        my_share(inputs, counts),
        grad.split(counts)[dist.get_rank()],
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert error(ours, theirs) < TOLERANCE if theirs.any() else not ours.any()
    return actual


def matches_one_process(device, before, dispatch):
    inputs = layer_inputs(device, T=120, E=12, K=4)
    assert_same_as_one_process(inputs, [40] * 3, score_before_experts=before, dispatch=dispatch)


def random_shapes(device, trials=12):
    choose, P = random.Random(0), dist.get_world_size()
    for _ in range(trials):
        counts, E = [choose.choice([0, 1, 33, 70]) for _ in range(P)], P * choose.randint(1, 4)
        D, K = 32 * choose.randint(1, 5), choose.randint(1, E)
        dispatch = choose.choice(["mxfp8", "bf16"])
        dtype = choose.choice([torch.bfloat16, torch.float32])
        x, *rest = layer_inputs(device, T=sum(counts), D=D, H=32, E=E, K=K)
        inputs = [x.to(dtype), *rest]
        if dispatch == "bf16" and dtype == torch.float32:
            inputs[0] = x  # one process would not round an fp32 gradient to bf16 before its cast
        assert_same_as_one_process(inputs, counts, dispatch=dispatch)


def uneven_token_counts(device):
    assert_same_as_one_process(layer_inputs(device, T=4112, D=32, H=32, E=6), [4095, 17, 0])
    assert_same_as_one_process(layer_inputs(device, T=0, E=6), [0, 0, 0])


def every_token_to_rank_0(device):
    P = dist.get_world_size()
    inputs = layer_inputs(device, T=32 * P, E=2 * P)
    inputs[2] = torch.tensor([1, 0], dtype=torch.int32, device=device).expand(32 * P, 2)
    weight_grads = assert_same_as_one_process(inputs, [32] * P)[3:]
    assert [bool(grad.any()) for grad in weight_grads] == [dist.get_rank() == 0] * 3


def gpt_oss(device):
    P = dist.get_world_size()
    x, scores, ids, gate, up, down = layer_inputs(device, T=32 * P, E=2 * P, K=3)
    biases = [torch.randn(2 * P, width, device=device).bfloat16() for width in (192, 64)]
    inputs = [x, scores, ids, torch.cat([gate, up], 1), None, down, *biases]
    # The output bias sees the gradient as it travels, so compare where it travels unrounded.
    assert_same_as_one_process(
        inputs, [32] * P, activation=Activation(limit=7.0, **GPT_OSS), dispatch="bf16"
    )


def as_close_to_float64_as_plain_mxfp8(device):
    inputs, counts = layer_inputs(device, T=1026, E=6, K=3), [342] * 3
    grad = torch.randn_like(inputs[0])
    exact, plain = (
        my_share(with_grads(partial(moe, **linear), inputs, grad, torch.float64), counts)
        for linear in ({}, {"linear": PlainMXFP8.apply})
    )
    across = partial(routed_experts, group=dist.group.WORLD)
    actual = with_grads(across, my_share(inputs, counts), grad.split(counts)[dist.get_rank()])
    for ours, theirs, truth in zip(actual, plain, exact, strict=True):
        assert error(ours, truth) < 1.15 * error(theirs, truth)


def a_nan_stays_with_its_token(device):
    x, *rest = my_inputs(device)
    x[5, 7] = torch.nan
    out = routed_experts(x, *rest, group=dist.group.WORLD)
    assert (~out.isfinite()).any(1).nonzero().tolist() == [[5]]


def strided_inputs_and_gradients(device, dispatch):
    x, scores, ids, *weights = my_inputs(device)
    across = layer(Options(dispatch=dispatch), dist.group.WORLD)
    expected = with_grads(across, [x, scores, ids, *weights], torch.ones_like(x))
    transposed = [t.T.contiguous().T for t in (x, scores, ids)]
    actual = with_grads(across, [*transposed, *weights], x.new_ones(()).expand_as(x))
    assert all(map(torch.equal, actual, expected))


def frozen_inputs_skip_their_replies(device, hops=1):
    x, scores, ids, *weights = my_inputs(device)
    across = partial(routed_experts, group=dist.group.WORLD)
    out, *grads = with_grads(across, [x, scores, ids, *weights], torch.ones_like(x))
    with torch.inference_mode():
        assert torch.equal(across(x, scores, ids, *weights), out)
    loss = across(x, scores, ids, *weights[:2], weights[2].requires_grad_()).sum()
    with Traffic() as traffic:
        loss.backward()
    assert len(traffic.all_to_all) == hops
    assert torch.equal(weights[2].grad, grads[-1])


def other_work_runs_while_rows_travel(device):
    x, scores, ids, *weights = my_inputs(device)
    layer = Weights(*(w.requires_grad_() for w in weights)), Options(), dist.group.WORLD
    with Traffic() as traffic:
        out = apply_experts(x.requires_grad_(), scores, ids, *layer, x.sin, x.cos)
        out.backward(x)
    ops = [op for op in traffic.ops if op in ("sin", "cos", "weight_grad") or "all" in op]
    forward = "all_to_all_single sin alltoall_base_ cos"
    assert ops == f"{forward} alltoall_base_ alltoall_base_ weight_grad weight_grad".split()
    assert traffic.ops.index("sin") < traffic.ops.index("wait_tensor")


def one_host_sync(device, recomputes):
    x, *rest = my_inputs(device)
    across = partial(routed_experts, x.requires_grad_(), *rest, group=dist.group.WORLD)
    across = partial(checkpoint, across, use_reentrant=False) if recomputes else across
    across().sum().backward()  # compiles the kernels
    with host_syncs(device) as syncs:
        loss = across().sum()
        assert syncs() == 1
        loss.backward()
        assert syncs() == 1


@contextmanager
def host_syncs(device):
    """The exchanges of counts, which the host reads, and on a GPU any other sync that CUDA sees."""
    with (
        mock.patch.object(counting, "dist", wraps=dist) as counts,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("warn")

        def others():
            syncs = [w for w in caught if "called a synchronizing" in str(w.message)]
            return sum(w.filename != counting.__file__ for w in syncs)

        yield lambda: counts.all_to_all_single.call_count + others()
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("default")


def with_a_shared_expert(x, scores, ids, *weights):
    shared, layer = [], (Weights(*weights), Options(), dist.group.WORLD)
    return apply_experts(x.sin(), scores, ids, *layer, lambda: shared.append(x.tanh())) + shared[0]


def microbatches_in_flight_each_get_their_own_plan(device):
    def two_layers(x, scores, ids, *weights):
        x = with_a_shared_expert(x, scores, ids, *weights)
        return with_a_shared_expert(x, scores, 2 * dist.get_world_size() - 1 - ids, *weights)

    batches = [my_inputs(device) for _ in range(3)]
    outs = [
        checkpoint(two_layers, x.requires_grad_(), *rest, use_reentrant=False)
        for x, *rest in batches
    ]
    for index in (1, 0, 2, 0):
        x = batches[index][0]
        (grad,) = torch.autograd.grad(outs[index], x, x, retain_graph=True)
        assert torch.equal(grad, with_grads(two_layers, batches[index], x)[1])


def ranks_that_disagree_all_get_the_error(device):
    x, scores, ids, *weights = inputs = my_inputs(device)
    for name, odd in [
        ("top k", [x, scores[:, :1], ids[:, :1], *weights]),
        ("x requires grad", [x.clone().requires_grad_(), scores, ids, *weights]),
        ("scores require grad", [x, scores.clone().requires_grad_(), ids, *weights]),
        ("anything requires grad", [*inputs[:-1], weights[2].clone().requires_grad_()]),
        ("experts per rank", [x, scores, ids, *(w.repeat(2, 1, 1) for w in weights)]),
    ]:
        with pytest.raises(ValueError, match=rf"must agree on {name}, but by rank it is \[\d, "):
            routed_experts(*(odd if dist.get_rank() == 1 else inputs), group=dist.group.WORLD)


def checkpointing(device, saves_exchanges, hops=1):
    P = dist.get_world_size()
    inputs = my_share(layer_inputs(device, E=2 * P), [50, 46] + [0] * (P - 2))
    grad = torch.randn_like(inputs[0])
    saved = [torch.ops._c10d_functional.all_to_all_single.default] if saves_exchanges else []
    contexts = partial(create_selective_checkpoint_contexts, saved)
    block = partial(checkpoint, with_a_shared_expert, use_reentrant=False, context_fn=contexts)
    with Traffic() as traffic:
        actual = with_grads(block, inputs, grad)
    assert all(map(torch.equal, actual, with_grads(with_a_shared_expert, inputs, grad)))
    # Tokens and replies each way, and the scores' gradients. Only the dispatch may run again.
    assert len(traffic.all_to_all) == 6 * hops - saves_exchanges
    assert torch._C._distributed_c10d._get_work_registry_size() == 0


def a_recomputed_routing_that_differs_is_refused(device):
    if device != "cpu":  # a GPU asserts, which ends the process
        return
    x, scores, ids, *weights = my_inputs(device)
    routings = [ids % 2, ids]
    out = checkpoint(
        lambda x: with_a_shared_expert(x, scores, routings.pop(0), *weights),
        x.requires_grad_(),
        use_reentrant=False,
    )
    with pytest.raises(RuntimeError, match="recomputed another routing"):
        out.sum().backward()


def compiled_and_checkpointed(device, compile_outside):
    torch._dynamo.reset()
    compile = partial(torch.compile, backend="aot_eager", dynamic=True)
    recompute = partial(checkpoint, use_reentrant=False)
    if compile_outside:
        block = compile(lambda x, *rest: recompute(with_a_shared_expert, x * 2, *rest))
    else:
        block = partial(recompute, compile(lambda x, *rest: with_a_shared_expert(x * 2, *rest)))
    for step, counts in enumerate([[40, 21, 35], [17, 50, 29], [23, 38, 77], [90, 11, 13]]):
        inputs = [t.clone() for t in my_share(layer_inputs(device, T=sum(counts), E=9), counts)]
        grad = torch.randn_like(inputs[0])
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            actual = with_grads(block, inputs, grad)
        expected = with_grads(lambda x, *rest: with_a_shared_expert(x * 2, *rest), inputs, grad)
        assert all(map(torch.equal, actual, expected))


def kernels_get_no_tensor_in_flight(device):
    """Functional collectives return a wrapper, whose data pointer is null."""
    x, scores, ids, *weights = my_share(layer_inputs(device, E=6), [33, 33, 30])
    backend, group, splits = select(x.device), dist.group.WORLD, [10] * 3

    def results(wrap):
        leaf = wrap(x.clone()).requires_grad_()
        out = routed_experts(leaf, wrap(scores), wrap(ids), *weights, group=group)
        rows = x[:30].clone().requires_grad_()
        reply = a2a_combine_hp_fwd_mxfp8_bwd(rows, splits, splits, group)
        return [
            out,
            *torch.autograd.grad([out, reply], [leaf, rows], [wrap(x), wrap(x[:30])]),
            a2a_dispatch_mxfp8_fwd_hp_bwd(wrap(x[:30]), splits, splits, group).qdata.float(),
        ]

    with (
        mock.patch.object(backend, "quantize_into", wraps=backend.quantize_into) as cast,
        mock.patch.object(backend, "destinations", wraps=backend.destinations) as route,
        replay.paused(),
    ):
        wrapped = results(AsyncCollectiveTensor)
    assert {type(call.args[0]) for call in cast.mock_calls + route.mock_calls} == {torch.Tensor}
    assert_same(wrapped, results(lambda tensor: tensor))


def refusals(device):
    x, scores, ids, *weights = my_inputs(device)
    for wrong in (-1, 6) if device == "cpu" else ():  # a GPU asserts, which ends the process
        with pytest.raises(ValueError, match=rf"\[0, 6\), but one is {wrong}"):
            routed_experts(x, scores, ids.fill_(wrong), *weights, group=dist.group.WORLD)
    with pytest.raises(TypeError, match="group must be a ProcessGroup"):
        routed_experts(x, scores, ids, *weights, group="ep")


BOTH, WIRES = (False, True), ("mxfp8", "bf16")
CASES = [
    *[(matches_one_process, before, wire) for before in BOTH for wire in WIRES],
    (random_shapes,),
    (uneven_token_counts,),
    (every_token_to_rank_0,),
    (gpt_oss,),
    (as_close_to_float64_as_plain_mxfp8,),
    (a_nan_stays_with_its_token,),
    *[(strided_inputs_and_gradients, wire) for wire in WIRES],
    (frozen_inputs_skip_their_replies,),
    (other_work_runs_while_rows_travel,),
    *[(one_host_sync, recomputes) for recomputes in BOTH],
    (microbatches_in_flight_each_get_their_own_plan,),
    (ranks_that_disagree_all_get_the_error,),
    *[(checkpointing, saves) for saves in BOTH],
    (a_recomputed_routing_that_differs_is_refused,),
    *[(compiled_and_checkpointed, outside) for outside in BOTH],
    (kernels_get_no_tensor_in_flight,),
    (refusals,),
]


def test_on_three_ranks(device):
    run_cases(3, device, CASES)


def bytes_per_token(ranks, T=256, D=2048, H=32, E=128, K=8):
    """Forward plus backward on the first `ranks` ranks: stock's, then ours for each dispatch."""
    from torch.distributed.device_mesh import DeviceMesh
    from torchtitan.distributed.expert_parallel import ExpertParallel
    from torchtitan.models.moe.moe import MoE, MoEArgs

    from titan_mxfp8.hosts.titan import cpu

    cpu.enable()
    mesh = DeviceMesh("cpu", list(range(ranks)))
    if dist.get_rank() >= ranks:
        return None
    torch.manual_seed(dist.get_rank())
    x = torch.randn(T, D).bfloat16().requires_grad_()
    scores, ids = torch.rand(T, E, requires_grad=True).topk(K)

    stock = MoE(MoEArgs(num_experts=E, top_k=K, num_shared_experts=0), D, 1).bfloat16()
    stock.router.forward = lambda *_: (scores, ids, ids.flatten().bincount(minlength=E))
    stock.experts.forward = lambda rows, counts: rows  # what experts compute moves no bytes
    ExpertParallel()._apply(stock.experts, mesh)
    weights = Weights(*(x.new_zeros(E // ranks, *s) for s in ((H, D), (H, D), (D, H))))
    steps = [lambda: stock(x[None])] + [
        partial(apply_experts, x, scores, ids, weights, Options(dispatch=wire), mesh.get_group())
        for wire in WIRES
    ]
    sent = []
    for step in steps:
        with Traffic() as traffic:
            step().sum().backward(retain_graph=True)
        sent.append(sum(traffic.all_to_all) / T)
    return sent


def bytes_at_4_and_8_ranks():
    return {ranks: bytes_per_token(ranks) for ranks in (4, 8)}


def test_bytes_at_the_collectives():
    results = run_world(8, bytes_at_4_and_8_ranks)
    for ranks, bound in ((4, 0.40), (8, 0.53)):
        stock, mxfp8, bf16 = torch.tensor([r[ranks] for r in results[:ranks]]).mean(0).tolist()
        print(f"EP = {ranks}: stock {stock:.0f}, mxfp8 {mxfp8:.0f}, bf16 {bf16:.0f} bytes a token")
        assert stock == pytest.approx(4 * 8 * 2 * 2048, rel=1e-3)
        assert mxfp8 < bf16 < stock
        assert mxfp8 / stock <= bound
