from typing import NamedTuple

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.oracle import assert_same, layer_inputs, with_grads
from titan_mxfp8 import blocked_scales, formats, grouped_mm, linear, quantize, routed_experts
from titan_mxfp8.backends.replay import paused
from titan_mxfp8.formats import Activation, Routing
from titan_mxfp8.layer import product
from titan_mxfp8.layer.experts import Weights, apply_experts
from titan_mxfp8.layer.options import Options
from titan_mxfp8.layer.unfused import unfused_experts
from titan_mxfp8.ops import library, stages
from titan_mxfp8.ops.library import operator
from titan_mxfp8.weights.projection import Policy

ran = []


class Pair(NamedTuple):
    values: torch.Tensor
    scales: torch.Tensor


@operator
def doubled(backend: object, x: torch.Tensor, other: Pair | None) -> torch.Tensor:
    if not x.is_meta:
        ran.append([type(t) for t in (x, *(other or ()))])
    return x * 2


def double(x, other):
    return doubled(library.runner("auto", x, *other or ()), x, other)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.name())
        return op(*args, **kwargs or {})


class Wrapper(torch.Tensor):
    """Has no memory, like the result of a functional collective."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        return op(*torch.utils._pytree.tree_map_only(cls, lambda t: t.inner, args))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_plain_call_skips_the_dispatcher(mode, monkeypatch):
    monkeypatch.setattr(library, "flatten", None)
    with mode():
        assert double(torch.ones(1), None) == 2


def test_a_profiled_call_goes_through_the_op():
    with torch.profiler.profile(acc_events=True) as profile:
        double(torch.ones(1), None)
    assert "titan_mxfp8::doubled" in [event.name for event in profile.events()]


@pytest.mark.parametrize("wrapped", [0, 1])
def test_a_subclass_never_reaches_the_function(wrapped):
    x, other = (Wrapper(torch.ones(1)) if i == wrapped else torch.ones(1) for i in range(2))
    assert double(x, Pair(other, other)) == 2
    assert ran[-1] == [torch.Tensor] * 3


def test_meta_tensors_get_only_shapes():
    x, weight = torch.empty(5, 64, device="meta"), torch.empty(32, 64, device="meta")
    results = with_grads(linear, [x, weight], x[:, :32])
    assert [t.shape for t in results] == [(5, 32), (5, 64), (32, 64)]


def test_a_gradient_of_zeros_that_has_no_memory(device):
    inputs = layer_inputs(device)
    leaves = [t.requires_grad_() for t in inputs if t.is_floating_point()]
    for out in (routed_experts(*inputs), linear(inputs[0], inputs[3][0])):
        grads = torch.autograd.grad(out.sgn().sum(), leaves, materialize_grads=True)
        assert not any(grad.any() for grad in grads)


def test_transforms_and_tracers_reach_the_op(device):
    scales = torch.randint(255, (2, 5, 3), dtype=torch.uint8, device=device)
    expected = [blocked_scales(matrix) for matrix in scales]
    assert_same(torch.vmap(blocked_scales)(scales), expected)
    assert torch.equal(torch.func.functionalize(blocked_scales)(scales[0]), expected[0])
    graph = make_fx(lambda x: blocked_scales(x), pre_dispatch=True)(scales[0])
    assert "titan_mxfp8.blocked_scales" in graph.code


def test_batched_gradients(device):
    x, weight = (
        torch.randn(5, 64, device=device).requires_grad_(),
        torch.randn(32, 64, device=device),
    )
    grads = torch.randn(2, 5, 32, device=device)
    (batched,) = torch.autograd.grad(linear(x, weight), x, grads, is_grads_batched=True)
    assert_same(batched, [with_grads(linear, [x, weight], grad)[1] for grad in grads])


def test_a_mode_sees_each_stage_as_one_op_with_the_same_bits(device):
    inputs = layer_inputs(device)
    expected = with_grads(routed_experts, inputs, inputs[0])
    with Recorder() as mode:
        assert_same(with_grads(routed_experts, inputs, inputs[0]), expected)
    ours = [name for name in mode.names if name.startswith("titan_mxfp8")]
    forward = "cast_weight cast_weight cast_rows route project activate down"
    backward = "cast_rows rows_grad activation_grads input_grad weight_grad weight_grad"
    assert ours == [f"titan_mxfp8::{name}" for name in f"{forward} {backward}".split()]


@pytest.fixture
def comparable(monkeypatch):
    """`opcheck` compares tensors, but torch cannot subtract FP8, and panels have spares."""
    allclose, empty_panels = torch.allclose, formats.empty_panels

    def zeroed(*arguments):
        panels = empty_panels(*arguments)
        for tensor in [t for record in panels for t in record if t is not None]:
            tensor.zero_()
        return panels

    monkeypatch.setattr(
        torch, "allclose", lambda a, b, **kw: allclose(a.double(), b.double(), **kw)
    )
    for module in ("cuda", "hopper"):
        monkeypatch.setattr(f"titan_mxfp8.backends.{module}.empty_panels", zeroed)
    with paused():
        yield


def test_opcheck_passes_on_each_op(device, comparable):
    calls = {}

    class Collector(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "titan_mxfp8":
                args = [a.detach() if isinstance(a, torch.Tensor) else a for a in args]
                calls[op, tuple(a is None for a in args)] = args
            return op(*args, **kwargs or {})

    def ungated(x, scores, ids, *weights):
        options = Options(Activation("gelu", limit=2.0), policy=Policy(keep_casts=False))
        return apply_experts(x, scores, ids, Weights(None, *weights), options)

    def unfused(x, scores, ids, *weights):
        return unfused_experts(x, scores, ids, Weights(None, *weights), Options(), torch.relu)

    x, scores, ids, _, up, down = inputs = layer_inputs(device, T=40)
    offs = torch.tensor([1, 9, 20, 40], dtype=torch.int32, device=device)
    with Collector():
        with_grads(routed_experts, inputs, x)
        with_grads(ungated, [x, scores, ids, up, down, up[..., 0], down[..., 0]], x)
        with_grads(unfused, [x, scores, ids, up, down], x)
        with_grads(linear, [x, up[0, :64]], x)
        with_grads(grouped_mm, [x, down[..., :64], offs], x)
        blocked_scales(quantize(x).scale)
        cast = stages.cast_rows("auto", x)
        saved = product._Saved(cast, stages.Matrix(up, None, None, stages.Storage()), Routing(offs))
        product.product_grads("auto", up[0, :, :40].mT.clone(), saved, False, x.dtype, x.dtype)
    ops = {s.op for s in (*vars(stages).values(), product.product_grads) if hasattr(s, "op")}
    assert {op for op, _ in calls} == ops
    for (op, _), args in calls.items():
        torch.library.opcheck(op, args)


def test_selective_checkpointing_can_save_the_op():
    def twice(x):
        return Twice.apply(x).sin()

    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: double(x, None))
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    ran.clear()
    saved = [doubled.op]
    options = {"context_fn": lambda: create_selective_checkpoint_contexts(saved)}
    checkpoint(twice, torch.ones(1, requires_grad=True), use_reentrant=False, **options).backward()
    assert len(ran) == 1
