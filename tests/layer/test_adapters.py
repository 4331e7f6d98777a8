"""Adapters on experts, in the fused layer and in the unfused one."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.oracle import GPT_OSS, assert_same, error, hidden, layer_inputs, moe, with_grads
from titan_mxfp8 import Activation
from titan_mxfp8.backends import reference, select
from titan_mxfp8.formats import Routing
from titan_mxfp8.layer.adapted import adapted_experts
from titan_mxfp8.layer.adapter import Adapter
from titan_mxfp8.layer.experts import Weights
from titan_mxfp8.layer.options import Options
from titan_mxfp8.layer.unfused import unfused_experts
from titan_mxfp8.ops import adapters as ops

SCALE = 0.5
either_layer = pytest.mark.parametrize("fused", [True, False])


def inputs_of(device, rank=8, **sizes):
    """What gets a gradient, with the ids, and then the frozen matrices."""
    x, scores, ids, gate, up, down = layer_inputs(device, **sizes)
    matrices = torch.cat([gate, up], 1), down
    shapes = [s for E, N, C in (w.shape for w in matrices) for s in ((E, rank, C), (E, N, rank))]
    return [x, scores, ids, *(0.2 * torch.randn(s, device=device) for s in shapes)], matrices


def layer(fused, matrices, x, scores, ids, *rest, gpt_oss=False, on=(True, True), **options):
    """gpt-oss's experts are flipped and interleaved, and have biases."""
    adapters = [Adapter(*rest[i * 2 : i * 2 + 2], SCALE) if on[i] else None for i in range(2)]
    gate_up, down = (w.mT.contiguous() if gpt_oss else w for w in matrices)
    weights = Weights(gate_up, None, down, *rest[4:], interleaved=gpt_oss, flipped=gpt_oss)
    shape = GPT_OSS if gpt_oss else {}
    given = x, scores, ids, weights, Options(Activation(**shape), **options)
    if fused:
        return adapted_experts(*given, *adapters)
    return unfused_experts(
        *given, partial(hidden, gated=True, interleaved=gpt_oss, **shape), *adapters
    )


@either_layer
@pytest.mark.parametrize(("gpt_oss", "rank", "experts"), [(False, 8, 4), (True, 40, 3)])
def test_against_their_sum_in_float64(device, fused, gpt_oss, rank, experts):
    def oracle(x, scores, ids, a, b, c, d, *biases):
        gate_up, down = matrices[0] + SCALE * b @ a, matrices[1] + SCALE * d @ c
        options = {"interleaved": True, **GPT_OSS} if gpt_oss else {}
        return moe(x, scores, ids, gate_up, None, down, *biases, **options)

    inputs, matrices = inputs_of(device, rank, T=512)
    inputs += [torch.randn(4, width, device=device) for width in (192, 64)] * gpt_oss
    kept = inputs[2] < experts
    inputs[2] = inputs[2].where(kept, -1)
    ours = partial(layer, fused, matrices, gpt_oss=gpt_oss, num_rows=int(kept.sum()))
    grad = torch.randn_like(inputs[0])
    right = with_grads(oracle, inputs, grad, torch.float64)
    # Up to three MXFP8 GEMMs lie on a path, each 0.038 off.
    assert max(map(error, with_grads(ours, inputs, grad), right)) < 0.07


@pytest.mark.parametrize("which", [0, 1])
def test_a_missing_adapter_is_one_of_zeros(device, which):
    inputs, matrices = inputs_of(device)
    x, scores, ids, *factors = inputs
    other = factors[2 - 2 * which : 4 - 2 * which]
    for factor in other:
        factor.zero_()

    def of(on, x, scores, *own):
        return layer(
            True, matrices, x, scores, ids, *(other + list(own) if which else [*own, *other]), on=on
        )

    leaves = [x, scores, *factors[2 * which : 2 * which + 2]]
    assert_same(*(with_grads(partial(of, on), leaves, x) for on in ((not which, which), (1, 1))))


@either_layer
def test_a_rank_with_no_rows(device, fused):
    inputs, matrices = inputs_of(device)
    inputs[2].fill_(-1)
    ours = partial(layer, fused, matrices, num_rows=0)
    assert not any(t.any() for t in with_grads(ours, inputs, inputs[0]))


@either_layer
def test_it_compiles_whole_and_repeats_its_bits(device, fused):
    inputs, matrices = inputs_of(device)
    eager = partial(layer, fused, matrices)
    compiled = torch.compile(eager, fullgraph=True, backend="aot_eager")
    for _ in range(2 if device.type == "cpu" else 20):  # on a GPU, the last are replayed
        inputs[0] = torch.randn_like(inputs[0])
        assert_same(with_grads(compiled, inputs, inputs[0]), with_grads(eager, inputs, inputs[0]))


def test_a_recomputation_stops_before_down(device):
    inputs, matrices = inputs_of(device)
    plain, ran = partial(layer, True, matrices), []

    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ran.append(op.name().removeprefix("titan_mxfp8::"))
            return op(*args, **kwargs or {})

    with Names():
        results = with_grads(partial(checkpoint, plain, use_reentrant=False), inputs, inputs[0])
    assert (ran.count("project"), ran.count("down")) == (2, 1)
    assert_same(results, with_grads(plain, inputs, inputs[0]))


@either_layer
def test_a_factor_of_another_shape_is_refused(fused):
    inputs, matrices = inputs_of("cpu")
    inputs[5] = inputs[5][:2]
    with pytest.raises(ValueError, match=r"first factor must be shaped \[4, 8, 96\]"):
        layer(fused, matrices, *inputs)


@pytest.mark.parametrize(
    ("rank", "width", "in_mxfp8", "gathers"), [(16, 2080, True, False), (100, 160, False, True)]
)
def test_each_gemm_against_float64(device, rank, width, in_mxfp8, gathers):
    backend, E, K = select(device), 7, 3
    ids = torch.tensor([0, 2, 2, 2, 2, 2, 3, 5], device=device)[torch.randint(8, (211, K))]
    ids[0, 0] = 4  # experts of no row, of one, and of several tiles
    slots = backend.route(ids, E)
    rows, expert_R = Routing(slots.offs_E), ids.flatten()[slots.slot_R]
    routing = slots if gathers else rows
    a = torch.randn(211 if gathers else 211 * K, width, device=device)
    a = (a * 2.0 ** torch.randint_like(a[:, :1], -4, 4)).bfloat16()
    a = backend.rows(a) if in_mxfp8 else a
    exact = (reference.dequantize(a) if in_mxfp8 else a).double()
    exact = exact[slots.slot_R // K] if gathers else exact
    w, base = torch.randn(E, rank, width, device=device), exact.bfloat16() * 256
    chosen = torch.nn.functional.one_hot(expert_R, E).double()

    inner = ops.low_rank(backend, a, w, 0.25, None, routing)
    outer = ops.low_rank(backend, inner, w.mT, 1.0, base, rows)
    grad = ops.factor_grad(backend, a, inner, routing, w.mT)
    w, inner = w.bfloat16().double(), inner.double()
    # Rounding the result to bf16 costs 0.002.
    assert error(inner, torch.einsum("Rc,erc,Re->Rr", exact, w, chosen) / 4) < 3e-3
    assert error(outer, base + torch.einsum("Rr,Re,erc->Rc", inner, chosen, w)) < 3e-3
    assert error(grad, torch.einsum("Rr,Re,Rc->ecr", inner, chosen, exact)) < 1e-5
