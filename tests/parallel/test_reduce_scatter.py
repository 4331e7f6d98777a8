"""Gradients that the GEMM writes for FSDP, against FSDP's own path and the unsharded experts."""

import copy
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter
from torch.distributed.tensor import Shard
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from tests.oracle import error, layer_inputs
from tests.parallel.harness import run_cases
from tests.worlds import losses, run_world, tiny_trainer
from titan_mxfp8 import compat
from titan_mxfp8.layer.experts import Weights, apply_experts
from titan_mxfp8.layer.options import Options
from titan_mxfp8.ops import stages
from titan_mxfp8.weights.all_gather import gather_in_mxfp8
from titan_mxfp8.weights.reduce_scatter import reduce_directly

MIXED = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
FP32 = MixedPrecisionPolicy()
MATRICES = ("gate", "up", "down")
T, D = 40, 64


class Experts(nn.Module):
    def __init__(self, device, E=4):
        super().__init__()
        _, self.scores, self.ids, *weights = layer_inputs(device, T, D, 96, E, 2, torch.float32)
        self.gate, self.up, self.down = map(nn.Parameter, weights)
        self.bias = nn.Parameter(torch.randn(E, D, device=device))

    def forward(self, x):
        weights = Weights(self.gate, self.up, self.down, down_bias=self.bias)
        return apply_experts(x, self.scores, self.ids, weights, Options().of(self))


class Block(nn.Module):
    def __init__(self, device, **sizes):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(D, device=device))
        self.experts = Experts(device, **sizes)

    def forward(self, x):
        return self.experts(x * self.gain) + x


def build(device, **sizes):
    return nn.Sequential(*(Block(device, **sizes) for _ in range(2)))


@cache
def mesh_of(device, ranks):
    shape = dist.get_world_size() // ranks, ranks
    return init_device_mesh(device, shape, mesh_dim_names=("other", "fsdp"))


def shard(model, direct, ranks=2, dim=0, factor=1, replicas=False, **options):
    """As TorchTitan does under expert parallelism, with `ranks` in each group."""
    mesh = mesh_of(model[0].gain.device.type, ranks)
    options = {"mp_policy": MIXED, "mesh": mesh if replicas else mesh["fsdp"], **options}
    for block in model:
        gather_in_mxfp8(block.experts, MATRICES, "experts")
        if direct:
            reduce_directly(block.experts)
        fully_shard(block.experts, shard_placement_fn=lambda p: Shard(dim % p.ndim), **options)
        fully_shard(block, **options)
    fully_shard(model, **options)
    for module in model.modules():
        if isinstance(module, FSDPModule) and factor is not None:
            module.set_gradient_divide_factor(factor)
            module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM
    return model


def batch(model, index=0, rank=None):
    seed = 10 * index + (dist.get_rank() if rank is None else rank)
    x = torch.randn(T, D, generator=torch.Generator().manual_seed(seed))
    return x.to(model[0].experts.ids.device)


def backward(model, index=0):
    model(batch(model, index)).square().sum().backward()


def grads(model):
    named = model.named_parameters()
    return {name: p.grad.to_local().clone() for name, p in named if p.grad is not None}


def spy_on_autograd():
    """Counts the weight gradients that are made for autograd."""
    return mock.patch.object(stages, "weight_grad", wraps=stages.weight_grad)


# What a user may do with a sharded model.


def accumulated(model):
    backward(model)
    backward(model, 1)
    model.zero_grad()
    backward(model, 2)
    model[0].experts.up.grad = None
    backward(model, 3)


def called_twice(model):
    (model(batch(model)).sum() + model(batch(model, 1)).square().sum()).backward()


def called_twice_with_no_input_gradient(model):
    """FSDP then reduces once, as the backward pass ends."""
    model[0].gain.requires_grad_(False)
    called_twice(model)


def recomputed(model):
    for block, reentrant in zip(model, (False, True), strict=True):
        block.forward = lambda x, f=block.forward, r=reentrant: checkpoint(f, x, use_reentrant=r)
    backward(model)


def with_hooks_on_one_rank(model):
    seen, weight = [], model[0].experts.down
    if dist.get_rank() == 0:
        weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.to_local().clone()))
    backward(model)
    backward(model, 1)
    assert dist.get_rank() or (len(seen) == 2 and torch.equal(seen[1], weight.grad.to_local()))


def after_a_failure(model):
    if hasattr(model, "reset_iter_state"):  # without it, FSDP itself cannot go on
        failing = mock.patch.object(stages, "write_weight_grad", side_effect=[None, MemoryError])
        with failing, pytest.raises(MemoryError):
            backward(model, 1)
        model.reset_iter_state()
    backward(model)


def synced_last(model):
    model.set_requires_gradient_sync(False)
    backward(model)
    model.set_requires_gradient_sync(True)
    backward(model, 1)


def for_the_input_alone(model):
    x = batch(model).requires_grad_()
    model(x).sum().backward(inputs=[x])
    assert not grads(model)


def frozen(model):
    for block in model:
        block.experts.gate.requires_grad_(False)
        block.experts.down.requires_grad_(False)
    backward(model)


def with_hooks_on_the_unsharded_weights(model):
    def double(experts, _):
        for weight in experts.parameters():
            weight.register_hook(lambda grad: 2 * grad)

    for block in model:
        block.experts.register_forward_pre_hook(double)
    backward(model)


def with_an_all_reduce_hook(model):
    for block in model:
        block.experts.set_all_reduce_hook(lambda shard: shard.mul_(3))
    backward(model)


class Tripling(DefaultReduceScatter):
    def __call__(self, output_tensor, input_tensor, **options):
        return super().__call__(output_tensor, 3 * input_tensor, **options)


def with_a_custom_collective(model):
    for block in model:
        block.experts.set_custom_reduce_scatter(Tripling())
    backward(model)


def compiled(model):
    for block in model:
        block.experts.forward = torch.compile(block.experts.forward, backend="eager")
    backward(model)


# The checks.


def same_as_fsdp(device, use, is_direct, options):
    """In fp32 FSDP rounds nothing, and a sum of two terms has one order: so, bit for bit."""
    options = {"mp_policy": FP32, **options}
    plain = build(device, E=options.pop("E", 4))
    ours, stock = (shard(copy.deepcopy(plain), direct, **options) for direct in (True, False))
    with spy_on_autograd() as to_autograd:
        use(ours)
    assert to_autograd.called != is_direct
    use(stock)
    torch.testing.assert_close(grads(ours), grads(stock), rtol=0, atol=0)


def near_fsdp(device, use, options):
    """Where the terms of a sum come in another order."""
    plain = build(device)
    ours, stock = (shard(copy.deepcopy(plain), d, mp_policy=FP32, **options) for d in (True, False))
    with spy_on_autograd() as to_autograd:
        use(ours)
    use(stock)
    assert not to_autograd.called and grads(ours).keys() == grads(stock).keys()
    assert all(error(grads(ours)[name], grad) < 1e-6 for name, grad in grads(stock).items())


def with_bf16_master_weights(device, use, ranks):
    """As TorchTitan's gpt-oss has. With fp32 copies of them, FSDP also rounds only the sum."""
    plain, policy = build(device).bfloat16(), MixedPrecisionPolicy(torch.float32, torch.float32)
    ours, stock = (shard(copy.deepcopy(plain), d, ranks, mp_policy=policy) for d in (True, False))
    with spy_on_autograd() as to_autograd:
        use(ours)
    use(stock)
    if use is accumulated:
        assert not to_autograd.called
        torch.testing.assert_close(grads(ours), grads(stock), rtol=0, atol=0)
    else:  # FSDP gets the term that the GEMM cannot add, so a few roundings differ
        assert all(error(grads(ours)[name], grad) < 2**-7 for name, grad in grads(stock).items())


def same_as_unsharded(device, ranks, dim):
    """With bf16 weights too, the matrices' gradients are never rounded."""
    plain = build(device)
    ours = shard(copy.deepcopy(plain), True, ranks, dim)
    for block in plain:
        for p in (block.gain, block.experts.bias):
            p.data = p.data.bfloat16()
    first = dist.get_rank() // ranks * ranks
    for index in range(2):
        with spy_on_autograd() as to_autograd:
            backward(ours, index)
        assert not to_autograd.called
        for rank in range(first, first + ranks):
            plain(batch(plain, index, rank).bfloat16()).square().sum().backward()
    for name, p in plain.named_parameters():
        if name.endswith(MATRICES):
            expected = p.grad.chunk(ranks, dim)[dist.get_rank() - first]
            assert error(grads(ours)[name], expected) < 1e-6, name


def one_collective_and_one_input_at_a_time(device):
    model = shard(build(device), True, dim=1)
    inputs, alive = [], []
    reduce, write = compat.reduce_scatter_together, stages.write_weight_grad

    def count(*_):
        alive.append(sum(not ref.expired() for ref in inputs))

    def reducing(outs, wholes, ranks):
        inputs.append(StorageWeakRef(wholes[0].untyped_storage()))
        reduce(outs, [whole.clone() for whole in wholes], ranks)  # gloo's thread may keep them

    def writing(*arguments, **options):
        count()
        write(*arguments, **options)

    def watch(block, _, out):
        out.register_hook(count)

    model[0].register_forward_hook(watch)
    with (
        mock.patch.object(compat, "reduce_scatter_together", reducing),
        mock.patch.object(stages, "write_weight_grad", writing),
    ):
        backward(model)
    count()
    # The last block's input outlives its block's reduction, but not the first block's GEMMs.
    assert len(inputs) == 2 and alive == [0, 0, 1, 0, 0, 0]


def on_a_late_stream(device):
    """The collective's input is not reused, nor its result read, before it has run."""
    reduce = compat.reduce_scatter_together

    def late(*arguments):
        torch.cuda._sleep(2 * 10**8)  # cycles
        reduce(*arguments)

    with mock.patch.object(compat, "reduce_scatter_together", late):
        same_as_fsdp(device, accumulated, True, {"dim": 1})


def replayed_from_graphs(device, ranks):
    """One graph makes the gradients, and one adds to them."""
    model = shard(build(device), True, ranks, dim=1)
    inputs, graphs = [batch(model, index) for index in range(2)], []
    for x in inputs:
        model(x).square().sum().backward()
    expected = grads(model)
    model.zero_grad()
    for x in inputs:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(
            graphs[-1], graphs[0].pool() if graphs[1:] else None, capture_error_mode="thread_local"
        ):
            model(x).square().sum().backward()
    for graph in 2 * graphs:
        graph.replay()
    torch.testing.assert_close(grads(model), expected, rtol=0, atol=0)


def test_on_two_ranks(device):
    layouts = [{"ranks": 1}, {}, {"dim": 1}]
    in_bf16 = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    direct = [accumulated, recomputed, with_hooks_on_one_rank]
    left_to_fsdp = [
        *[(backward, {"dim": 2}), (backward, {"E": 3}), (backward, {"factor": 3})],
        (backward, {"ranks": 1, "replicas": True}),
        (backward, {"mp_policy": in_bf16}),
        (backward, {"offload_policy": CPUOffloadPolicy(pin_memory=False)}),
        *[(use, {}) for use in (synced_last, for_the_input_alone, frozen, compiled)],
        (with_hooks_on_the_unsharded_weights, {}),
        *[(use, {}) for use in (with_an_all_reduce_hook, with_a_custom_collective)],
    ]
    cases = [
        *[(same_as_unsharded, ranks, dim) for ranks, dim in [(1, 0), (2, 0), (2, 1)]],
        *[(same_as_fsdp, use, True, layout) for use in direct for layout in layouts],
        *[(same_as_fsdp, backward, True, {**layout, "factor": None}) for layout in layouts],
        *[(near_fsdp, called_twice, layout) for layout in layouts],
        (near_fsdp, called_twice_with_no_input_gradient, {}),
        *[(with_bf16_master_weights, accumulated, ranks) for ranks in (1, 2)],
        (with_bf16_master_weights, called_twice_with_no_input_gradient, 1),
        (same_as_fsdp, after_a_failure, True, {}),
        (one_collective_and_one_input_at_a_time,),
        *[(same_as_fsdp, use, False, options) for use, options in left_to_fsdp],
    ]
    if device.type == "cuda":  # ranks that share a GPU are slow, so only what a GPU could change
        cases = [*cases[:5], (with_bf16_master_weights, accumulated, 1), (on_a_late_stream,)]
        cases += [(replayed_from_graphs, ranks) for ranks in (1, 2)]
    run_cases(2, device, cases)


def test_on_four_ranks():
    cases = [(same_as_unsharded, ranks, dim) for ranks, dim in [(4, 0), (4, 1), (2, 1)]]
    run_cases(4, torch.device("cpu"), cases)


def the_trainer_takes_it(*options):
    for name in ("deepseek_v3", "gpt_oss", "llama4", "qwen3"):
        trainer = tiny_trainer(f"--model.name={name}", "--training.steps=1", *options)
        with spy_on_autograd() as to_autograd:
            losses(trainer)
        assert not to_autograd.called, name


def test_the_trainer_takes_it_under_expert_parallelism():
    run_world(2, the_trainer_takes_it, "--parallelism.expert_parallel_degree=2")
