"""Converted projections and FFNs on one device."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter
from torchtitan.models.moe import FeedForward

from tests.oracle import PlainMXFP8, error
from tests.titan import models
from titan_mxfp8 import convert, linear
from titan_mxfp8.backends import replay, select


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wv = (nn.Linear(64, 32) for _ in range(3))

    def forward(self, x):
        return self.wq(x) * self.wk(x) + self.wv(x)


def converted(module, device, **options):
    return convert(models.randomize(module).to(device), linears=True, small_linears=True, **options)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_input_that_feeds_three_projections_is_cast_once(device, compiled):
    attention = converted(Attention(), device)
    x, grad = torch.randn(2, 20, 64, device=device), torch.randn(2, 20, 32, device=device)

    def each_alone(x):
        q, k, v = (linear(x, m.weight, m.bias) for m in attention.children())
        return q * k + v

    expected = models.results(attention, x, grad, each_alone)
    call = torch.compile(attention, backend="aot_eager", fullgraph=True) if compiled else attention
    backend = select(device, "auto")
    with mock.patch.object(backend, "rows", wraps=backend.rows) as rows, replay.paused():
        torch.testing.assert_close(models.results(attention, x, grad, call), expected)
    operands = [call.args[0] for call in rows.call_args_list]
    assert [t.shape for t in operands if torch.is_tensor(t)].count((40, 64)) == 1
    assert attention.wq.shared_input._held is None


def test_a_shared_cast_never_serves_another_input(device):
    attention = converted(Attention(), device)
    x, wk = torch.randn(20, 64, device=device), attention.wk
    for change in (lambda: x + 1, lambda: x.add_(1)):
        attention.wq(x)
        other = change()
        assert torch.equal(wk(other), linear(other, wk.weight, wk.bias))
    with torch.inference_mode():
        out = attention(x.clone())
    assert torch.equal(out, attention(x))


@pytest.mark.parametrize("exclude", [[], ["w3"]])
def test_an_ffn_is_as_close_to_float64_as_plain_mxfp8(device, exclude):
    stock = models.randomize(FeedForward(64, 96)).to(device)
    x, grad = torch.randn(2, 1024, 64, device=device)
    ffn, mm = copy.deepcopy(stock).double(), PlainMXFP8.apply

    def plain_mxfp8(x):
        return mm(F.silu(mm(x, ffn.w1.weight)) * mm(x, ffn.w3.weight), ffn.w2.weight)

    exact, plain = (models.results(ffn, x.double(), grad, call) for call in (ffn, plain_mxfp8))
    convert(stock, linears=True, small_linears=True, exclude=exclude)
    assert type(stock).__name__ == ("FeedForward" if exclude else "MXFP8FeedForward")
    for name, ours in models.results(stock, x, grad).items():
        assert 1e-2 < error(ours, exact[name]) < 1.15 * error(plain[name], exact[name]), name


def test_layers_share_one_compiled_graph():
    """TorchTitan compiles each block with `fullgraph`, which fails at the ninth recompile."""
    counter = CompileCounter()
    blocks = [nn.Sequential(FeedForward(64, 32), Attention()) for _ in range(3)]
    for block in converted(nn.ModuleList(blocks), "cpu"):
        torch.compile(block, backend=counter, fullgraph=True)(torch.randn(4, 64))
    assert counter.frame_count == 1


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a = nn.Parameter(torch.randn(base.in_features, 4) / 8)
        self.b = nn.Parameter(torch.randn(4, base.out_features))

    def forward(self, x):
        return self.base(x) + x @ self.a @ self.b


def wrap(ffn, name):
    setattr(ffn, name, LoRA(getattr(ffn, name)).to(ffn.w1.weight.device))


def replace_forward(ffn, name):
    projection = getattr(ffn, name)
    projection.forward = lambda x: type(projection).forward(projection, x) * 3


EDITS = {
    "LoRA": wrap,
    "hook": lambda ffn, name: getattr(ffn, name).register_forward_hook(lambda m, x, y: y * 3),
    "pre-hook": lambda ffn, name: getattr(ffn, name).register_forward_pre_hook(lambda m, x: -x[0]),
    "backward hook": lambda ffn, name: getattr(ffn, name).register_full_backward_pre_hook(
        lambda m, grads: (-grads[0],)
    ),
    "forward": replace_forward,
}


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("name", ["w1", "w2", "w3"])
@pytest.mark.parametrize("edit", EDITS)
def test_what_is_put_on_a_shared_expert_s_projection_takes_effect(device, edit, name, first):
    stock, (x, grad) = models.moe().to(device), torch.randn(2, 1, 200, 64, device=device)
    ours = copy.deepcopy(stock)
    for model in (stock, ours):
        if model is ours and not first:
            convert(ours, linears=True, small_linears=True)
        torch.manual_seed(1)
        EDITS[edit](model.shared_experts, name)
    if first:
        convert(ours, linears=True, small_linears=True)
    expected = models.results(convert(stock), x, grad)  # its shared experts stay as they are
    actual = models.results(ours, x, grad)
    assert max(error(actual[key], value) for key, value in expected.items()) < 0.1
