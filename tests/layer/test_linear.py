from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.oracle import PlainMXFP8, error, with_grads
from titan_mxfp8 import linear
from titan_mxfp8.backends import select
from titan_mxfp8.backends.replay import paused
from titan_mxfp8.layer.linear import apply_linear
from titan_mxfp8.layer.options import Options
from titan_mxfp8.weights.projection import Policy


def operands(device, batch=(3, 37), K=96, N=160, dtype=torch.bfloat16):
    """x, weight, bias, and the output's gradient."""
    shapes = (*batch, K), (N, K), (N,), (*batch, N)
    return [torch.randn(shape, device=device).bfloat16().to(dtype) for shape in shapes]


def plain_mxfp8(x, weight, bias):
    return PlainMXFP8.apply(x.flatten(0, -2), weight).view(*x.shape[:-1], -1) + bias


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("batch", "K", "N"), [((3, 37), 96, 160), ((700,), 1056, 32)])
def test_each_gemm_is_mxfp8(device, dtype, batch, K, N):
    *inputs, grad = operands(device, batch, K, N, dtype)
    actual = with_grads(linear, inputs, grad)
    assert {tensor.dtype for tensor in actual} == {dtype}
    for ours, plain in zip(
        actual, with_grads(plain_mxfp8, inputs, grad, torch.float64), strict=True
    ):
        assert error(ours, plain) < 5e-3
    assert error(actual[0], F.linear(*(t.double() for t in inputs))) > 1e-2


@pytest.mark.parametrize("batch", [(), (0,), (2, 0), (1,)])
def test_any_leading_shape(device, batch):
    *inputs, grad = operands(device, batch)
    actual, expected = with_grads(linear, inputs, grad), with_grads(F.linear, inputs, grad)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        assert error(ours, theirs) < 0.08 if theirs.any() else not ours.any()


def test_any_strides(device):
    x, weight, bias, grad = operands(device, (50,))
    ones = grad.new_ones(()).expand_as(grad)
    strided = [F.pad(x, (1, 2))[:, 1:-2], weight.mT.contiguous().mT, bias]
    expected = with_grads(linear, [x, weight, bias], ones.contiguous())
    assert_same(with_grads(linear, strided, ones), expected)


def test_autocast_gives_bf16_results_and_fp32_gradients(device):
    *inputs, grad = operands(device, dtype=torch.float32)
    out, *grads = with_grads(torch.autocast(device.type, torch.bfloat16)(linear), inputs, grad)
    expected = with_grads(linear, inputs, grad)
    assert out.dtype == torch.bfloat16
    assert error(out, expected[0]) < 5e-3
    assert_same(grads[:2], expected[1:3])


def test_casting_the_weight_again_changes_nothing(device):
    *inputs, grad = operands(device)
    recast = with_grads(
        lambda *t: apply_linear(*t, Options(policy=Policy(keep_casts=False))), inputs, grad
    )
    assert_same(recast, with_grads(linear, inputs, grad))


@pytest.mark.parametrize(("frozen", "skipped"), [(0, "matmul"), (1, "weight_grad")])
def test_a_frozen_operand_costs_no_gemm(device, frozen, skipped):
    x, weight, _, grad = operands(device)
    expected = with_grads(linear, [x, weight], grad)
    trained = [x, weight][1 - frozen].requires_grad_()
    out = linear(x, weight)
    with mock.patch.object(select(device, "auto"), skipped, side_effect=AssertionError), paused():
        out.backward(grad)
    assert_same(trained.grad, expected[2 - frozen])
    with torch.inference_mode():
        assert_same(linear(x, weight), expected[0])


def test_compiles_whole(device):
    *inputs, grad = operands(device)
    compiled = torch.compile(linear, backend="aot_eager", fullgraph=True)
    assert_same(with_grads(compiled, inputs, grad), with_grads(linear, inputs, grad))
    with torch.no_grad():
        assert_same([compiled(*inputs)], [linear(*inputs)])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4, 48), (32, 48)], "input features to be a multiple of 32, .* but it is 48"),
        ([(4, 32), (40, 32)], "output features.* multiple of 32, .* but it is 40"),
        ([(4, 64), (32, 32)], r"x must be shaped \[4, 32\] to match weight"),
        ([(), (32, 32)], r"x must be shaped \[32\]"),
        ([(4, 32), (1, 32, 32)], r"weight must be shaped \[N, K\]"),
        ([(4, 32), (32, 32), (1,)], r"bias must be shaped \[32\]"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        linear(*map(torch.zeros, shapes))


def test_bad_dtypes_and_devices():
    with pytest.raises(TypeError, match=r"x must be .* but it is torch.float16"):
        linear(torch.zeros(4, 32).half(), torch.zeros(32, 32))
    with pytest.raises(ValueError, match="weight is on meta"):
        linear(torch.zeros(4, 32), torch.zeros(32, 32, device="meta"))
