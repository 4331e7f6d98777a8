"""FSDP with weights gathered in MXFP8, against the same modules with no FSDP."""

import copy
import logging
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from tests.oracle import layer_inputs
from tests.parallel.harness import Traffic, run_cases
from titan_mxfp8.layer.experts import Weights, apply_experts
from titan_mxfp8.layer.linear import apply_linear
from titan_mxfp8.layer.options import Options
from titan_mxfp8.weights.all_gather import gather_in_mxfp8
from titan_mxfp8.weights.gathered import GatheredWeight
from titan_mxfp8.weights.projection import Policy

OPTIONS = Options(policy=Policy(keep_casts=False))
MIXED = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)


class Layer(nn.Module):
    """Experts and a linear that are gathered in MXFP8, and a bias that is not."""

    def __init__(self, device, E=4, D=128, H=128, N=128):
        super().__init__()
        self.x, self.scores, self.ids, *weights = layer_inputs(
            device, 40, D, H, E, 2, torch.float32
        )
        self.gate, self.up, self.down = map(nn.Parameter, weights)
        self.dense = nn.Parameter(torch.randn(N, D, device=device) / D**0.5)
        self.bias = nn.Parameter(torch.randn(N, device=device))
        gather_in_mxfp8(self, ["gate", "up", "down", "dense"], "layers.3")

    def forward(self, x):
        return self.compute(x, self.gate, self.up, self.down, self.dense, self.bias)

    def compute(self, x, gate, up, down, dense, bias):
        x = apply_experts(x, self.scores, self.ids, Weights(gate, up, down), OPTIONS)
        return apply_linear(x, dense, bias, OPTIONS)


def shard(layer, mesh_shape=None, dim=0, **options):
    """Shards `layer`. The list that it returns fills with the weights that each forward saw."""
    mesh_shape = mesh_shape or (dist.get_world_size(),)
    mesh = init_device_mesh(
        layer.x.device.type, mesh_shape, mesh_dim_names=("a", "b")[: len(mesh_shape)]
    )
    options = {"mp_policy": MIXED, "reshard_after_forward": True, **options}
    fully_shard(
        layer, mesh=mesh, shard_placement_fn=lambda p: Shard(min(dim, p.ndim - 1)), **options
    )
    layer.set_gradient_divide_factor(1)
    layer.set_force_sum_reduction_for_comms(True)
    seen = []
    layer.register_forward_pre_hook(lambda layer, _: seen.append(dict(layer.named_parameters())))
    return seen


def whole(tensor, device):
    return tensor.detach().to(device).full_tensor()


def assert_trains_as_unsharded(layer, twin, dtype=torch.bfloat16):
    """Bit for bit, over fused optimizer steps. Only rank 0 has a gradient, so its sum is exact."""
    x, device = twin.x.to(dtype), twin.x.device
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.05, fused=True)
    for _ in range(2):
        weights = {
            name: whole(p, device).to(dtype).requires_grad_()
            for name, p in layer.named_parameters()
        }
        expected = functional_call(twin, weights, (x,))
        grad = torch.randn_like(expected)
        expected.backward(grad)
        actual = layer(x.clone().requires_grad_())
        actual.backward(grad * (dist.get_rank() == 0))
        assert torch.equal(actual, expected)
        for name, p in layer.named_parameters():
            layout = p.device_mesh, p.placements
            mine = distribute_tensor(weights[name].grad.float(), *layout, src_data_rank=None)
            assert torch.equal(p.grad.to_local().to(device), mine.to_local()), name
            assert type(p.to_local()) is torch.Tensor
        optimizer.step()
        optimizer.zero_grad()


def in_mxfp8(seen):
    return {name for name, weight in seen[-1].items() if isinstance(weight, GatheredWeight)}


def same_as_unsharded(device, sizes, options, plain=()):
    twin = Layer(device, **sizes)
    seen = shard(layer := copy.deepcopy(twin), **options)
    assert_trains_as_unsharded(
        layer, twin, options.get("mp_policy", MIXED).param_dtype or torch.float32
    )
    assert in_mxfp8(seen) == {"gate", "up", "down", "dense"} - set(plain)


class Stacks(Layer):
    """Experts alone, as in their own FSDP group."""

    def __init__(self, device):
        super().__init__(device, E=3, H=96)
        self.dense = self.bias = None

    def forward(self, x):
        weights = Weights(self.gate, self.up, self.down)
        return apply_experts(x, self.scores, self.ids, weights, OPTIONS)


def stacks_by_rows_are_copied_once(device):
    twin = Stacks(device)
    shard(layer := copy.deepcopy(twin), dim=1)
    assert_trains_as_unsharded(layer, twin)
    with Traffic() as traffic:
        layer.unshard(async_op=True).wait()
    assert traffic.all_gather and not {"cat", "split_with_sizes_copy"} & set(traffic.ops)
    layer.reshard()
    assert_trains_as_unsharded(layer, twin)


def offloaded(device):
    same_as_unsharded(device, {}, {"offload_policy": CPUOffloadPolicy(pin_memory=False)})


def cut_blocks_are_reported_once(device):
    logger = logging.getLogger("titan_mxfp8.weights.all_gather")
    with mock.patch.object(logger, "warning") as warning:
        for _ in range(2):
            same_as_unsharded(device, {"H": 96}, {"dim": 2}, plain=["down"])
    (call,) = warning.call_args_list
    assert "layers.*.down" in call.args[0] and "24 columns" in call.args[0]


def activations_offloaded(device):
    twin = Layer(device)
    shard(layer := copy.deepcopy(twin))
    compute = layer.compute

    def offloaded(*inputs):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):  # as `offload_wrapper` does
            return compute(*inputs)

    layer.compute = offloaded
    assert_trains_as_unsharded(layer, twin)


def recomputed_and_compiled(device, backend):
    twin = Layer(device)
    seen = shard(layer := copy.deepcopy(twin))
    compute = partial(checkpoint, layer.compute, use_reentrant=False)
    layer.compute = torch.compile(compute, backend=backend, fullgraph=True) if backend else compute
    assert_trains_as_unsharded(layer, twin)
    assert len(in_mxfp8(seen)) == 4


def about_one_byte_travels_and_is_freed(device):
    seen = shard(layer := Layer(device, D=256, N=64))  # the linear's shards are half a tile high

    def held():
        weights = [seen[-1][name] for name in in_mxfp8(seen)]
        return sum(w.tile_values.untyped_storage().nbytes() for w in weights) / count

    with Traffic() as traffic, mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as ours:
        out = layer(layer.x.bfloat16())
    (reduction,) = ours.mock_calls  # the group's one collective beside FSDP's own
    scales = reduction.args[0].nbytes
    count = sum(p.numel() for p in layer.parameters() if p.ndim > 1)
    assert (sum(traffic.all_gather) + scales - 2 * layer.bias.numel()) / count == 1 + 1 / 1024
    assert held() == 0
    layer.unshard()
    assert held() == 1
    assert layer.dense.tile_scales.untyped_storage().nbytes() == scales  # those of all four
    with pytest.raises(RuntimeError, match='all_gather = "bf16"'):
        layer.dense.sum()
    with Traffic() as traffic:
        out.sum().backward()
    assert not traffic.all_gather and held() == 0


def never_stale(device, reshard):
    twin, other = Layer(device), Layer(device)
    shard(layer := copy.deepcopy(twin), reshard_after_forward=reshard)
    shard(source := copy.deepcopy(other))
    for assign in (False, True):
        with torch.no_grad():
            layer(twin.x)  # as a validation pass does, this may leave it unsharded
        layer.load_state_dict(
            {k: v * (2 + assign) for k, v in source.state_dict().items()}, assign=assign
        )
        assert_trains_as_unsharded(layer, twin)
        assert all(type(v.to_local()) is torch.Tensor for v in layer.state_dict().values())


class SideBySide(nn.Sequential):
    def forward(self, x):
        return torch.stack([layer(x) for layer in self])


@torch.no_grad()
def a_late_rank(device):
    """The others cast every layer's shards while their first gather still waits its turn."""
    twin = SideBySide(*(Layer(device) for _ in range(4)))
    for index, weight in enumerate(twin.parameters()):
        weight *= 2.0 ** (index % 7 - 3)  # so that one weight's scales are wrong for another
    model, x = copy.deepcopy(twin), twin[0].x.bfloat16()
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=MIXED, reshard_after_forward=True)
    expected = twin.bfloat16()(x)
    assert torch.equal(model(x), expected)
    if device == "cuda" and dist.get_rank() == 0:
        torch.cuda._sleep(10**9)  # cycles
    ahead = dist.all_reduce(torch.zeros(1, device=device), async_op=True)
    actual = model(x)
    ahead.wait()
    assert torch.equal(actual, expected)


def test_on_four_ranks(device):
    everything = ["gate", "up", "down", "dense"]
    layouts = [
        ({}, {}),
        ({}, {"reshard_after_forward": False}),
        ({}, {"reshard_after_forward": 2}, everything),
        ({}, {"mp_policy": MixedPrecisionPolicy()}),
        ({"E": 3}, {}),
        ({"E": 5}, {}),
        ({"H": 256}, {"dim": 1}),
        ({"H": 96, "N": 32}, {"dim": 1}),
        ({}, {"dim": 2}),
        ({}, {"mesh_shape": (2, 2)}),
        ({}, {"mesh_shape": (4, 1)}),
    ]
    cases = [
        *[(same_as_unsharded, *layout) for layout in layouts],
        (offloaded,),
        (activations_offloaded,),
        (cut_blocks_are_reported_once,),
        *[(recomputed_and_compiled, backend) for backend in (None, "aot_eager")],
        (about_one_byte_travels_and_is_freed,),
        *[(never_stale, reshard) for reshard in (False, True)],
    ]
    if device.type == "cuda":  # ranks that share a GPU are slow, so only what a GPU could change
        cases = [(same_as_unsharded, *layouts[index]) for index in (0, 4, 7, 10)] + [(offloaded,)]
    run_cases(4, device, [(a_late_rank,), (stacks_by_rows_are_copied_once,), *cases])


def test_on_five_ranks():
    """The experts are uneven, and the last rank has none. So is the linear, whose tiles are cut."""
    run_cases(5, torch.device("cpu"), [(same_as_unsharded, {"N": 96}, {})])
