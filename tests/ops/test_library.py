import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.oracle import assert_same, layer_inputs, with_grads
from titan_mxfp8 import blocked_scales, linear, routed_experts
from titan_mxfp8.ops.library import operator

ran = []


@operator("test_double", lambda x, others: torch.empty_like(x))
def double(x: torch.Tensor, others: list[torch.Tensor]) -> torch.Tensor:
    ran.append([type(t) for t in (x, *others)])
    return x * 2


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
    monkeypatch.delattr(torch.library.CustomOpDef, "__call__")
    with mode():
        assert double(torch.ones(1), []) == 2


def test_a_profiled_call_goes_through_the_op(monkeypatch):
    monkeypatch.setattr(torch.library.CustomOpDef, "__call__", lambda *args: "dispatched")
    with torch.profiler.profile(acc_events=True):
        assert double(torch.ones(1), []) == "dispatched"


@pytest.mark.parametrize("wrapped", [0, 1])
def test_a_subclass_never_reaches_the_function(wrapped):
    x, other = (Wrapper(torch.ones(1)) if i == wrapped else torch.ones(1) for i in range(2))
    assert double(x, [other]) == 2
    assert ran[-1] == [torch.Tensor] * 2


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


def test_a_mode_sees_each_pass_as_one_op_with_the_same_bits(device):
    inputs = layer_inputs(device)
    expected = with_grads(routed_experts, inputs, inputs[0])
    with Recorder() as mode:
        assert_same(with_grads(routed_experts, inputs, inputs[0]), expected)
    ours = [name for name in mode.names if name.startswith("titan_mxfp8")]
    assert ours == ["titan_mxfp8::experts", "titan_mxfp8::experts_backward"]


def test_selective_checkpointing_can_save_the_op():
    def twice(x):
        return Twice.apply(x).sin()

    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: double(x, []))
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    ran.clear()
    saved = [torch.ops.titan_mxfp8.test_double.default]
    options = {"context_fn": lambda: create_selective_checkpoint_contexts(saved)}
    checkpoint(twice, torch.ones(1, requires_grad=True), use_reentrant=False, **options).backward()
    assert len(ran) == 1
