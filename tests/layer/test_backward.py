"""What a backward pass runs, keeps and refuses."""

from collections import Counter
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.pipelining import stage
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.oracle import assert_same, layer_inputs, with_grads
from titan_mxfp8 import grouped_mm, linear, routed_experts
from titan_mxfp8.backends import select
from titan_mxfp8.backends.replay import paused
from titan_mxfp8.layer.backward import serve_split_schedules
from titan_mxfp8.layer.experts import Weights, apply_experts
from titan_mxfp8.layer.linear import apply_linear
from titan_mxfp8.layer.options import Options
from titan_mxfp8.ops import stages
from titan_mxfp8.weights.projection import Policy


@contextmanager
def counted(device):
    """Yields a function that gives the GEMMs and combines since its last call."""
    backend, counts = select(device, "auto"), Counter()

    def spy(name):
        real = getattr(backend, name)
        return lambda *args, **kwargs: (counts.update([name]), real(*args, **kwargs))[1]

    def since():
        seen = dict(counts)
        counts.clear()
        return seen

    spies = {name: spy(name) for name in ("matmul", "weight_grad", "combine")}
    with mock.patch.multiple(backend, **spies), paused():
        yield since


class Block(nn.Module):
    def __init__(self, device, **policy):
        super().__init__()
        self.x, self.scores, self.ids, *weights = layer_inputs(device, dtype=torch.float32)
        self.weights = nn.ParameterList([weights[0][0, :64].clone(), *weights])
        self.options = Options(policy=Policy(**policy))

    def forward(self, x):
        dense, *weights = self.weights
        x = apply_linear(x, dense, None, self.options)
        return apply_experts(x, self.scores, self.ids, Weights(*weights), self.options)


def test_a_split_backward_pass_runs_each_gemm_once_and_in_its_half(device):
    serve_split_schedules()
    block = Block(device)
    x, grad = block.x.requires_grad_(), torch.randn_like(block.x)
    expected = torch.autograd.grad(block(x), [x, *block.parameters()], grad)
    out = block(x)
    with counted(device) as since:
        (x_grad,), groups = stage.stage_backward_input([out], [grad], [x], block.parameters())
        assert since() == {"matmul": 3, "combine": 1}
        del out
        stage.stage_backward_weight(block.parameters(), groups)
        assert since() == {"weight_grad": 3}
    assert_same([x_grad, *(w.grad for w in block.parameters())], expected)


def test_two_passes_with_different_gradients_share_nothing(device):
    serve_split_schedules()
    block = Block(device)
    x, weights = block.x.requires_grad_(), list(block.parameters())
    out, (first, second) = block(x), torch.randn(2, *x.shape, device=device)
    torch.autograd.grad(out, x, first, retain_graph=True)
    expected = torch.autograd.grad(block(x), weights, second)
    assert_same(torch.autograd.grad(out, weights, second), expected)


def test_autograd_grad_leaves_the_grads_alone(device):
    block = Block(device, add_to_grad=True)
    x, weights = block.x.requires_grad_(), list(block.parameters())
    block(x).sum().backward()
    before = [w.grad.clone() for w in weights]
    torch.autograd.grad(block(x).sum(), x)
    assert_same(torch.autograd.grad(block(x).sum(), weights), before)
    block(x).sum().backward(inputs=[weights[1]])
    assert_same([w.grad for w in weights], [before[0], 2 * before[1], *before[2:]])


def test_a_second_derivative_is_refused(device):
    x, scores, ids, gate, up, down = layer_inputs(device)
    x, offs = x.requires_grad_(), torch.tensor([9, 20, 50, 96], dtype=torch.int32, device=device)
    outs = routed_experts(x, scores, ids, gate, up, down), linear(x, up[0])
    for out in (*outs, grouped_mm(x, down, offs)):
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(out.sum() + x.square().sum(), x, create_graph=True)


@pytest.mark.parametrize(("kept", "again"), [([], 2), ([stages.project.op], 0)])
def test_a_recomputation_stops_before_down(device, kept, again):
    block = Block(device)
    contexts = {"context_fn": partial(create_selective_checkpoint_contexts, kept)} if kept else {}
    out = checkpoint(block, x := block.x.requires_grad_(), use_reentrant=False, **contexts)
    with counted(device) as since:
        (grad,) = torch.autograd.grad(out, x, x)
        assert since() == {"matmul": 3 + again, "combine": 1, "weight_grad": 3}
    assert torch.equal(grad, with_grads(block, [x], x)[1])


def test_a_frozen_weight_gets_no_gemm_and_no_saved_copy(device):
    block, saved = Block(device).requires_grad_(False), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = block(block.x.requires_grad_())
    assert not [t for t in saved if t.ndim == 3 and t.itemsize == 1]
    with counted(device) as since:
        out.sum().backward()
        assert "weight_grad" not in since()
