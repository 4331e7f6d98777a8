from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.oracle import assert_same, error, with_grads
from titan_mxfp8 import linear
from titan_mxfp8.layer.joint import joint_linears
from titan_mxfp8.layer.options import Options
from titan_mxfp8.weights.frozen import stored_in_mxfp8
from titan_mxfp8.weights.projection import Policy

WIDTHS = (1024, 512, 96)


def inputs_of(device):
    weights = [torch.randn(N, 160, device=device) / 12 for N in WIDTHS]
    return [torch.randn(2, 300, 160, device=device), *weights, torch.randn(512, device=device)]


def joint(x, q, k, v, bias, keep_casts=True):
    options = Options(policy=Policy(keep_casts))
    return torch.cat(joint_linears(x, [q, k, v], [None, bias, None], options), -1)


def apart(function, x, q, k, v, bias):
    return torch.cat([function(x, q, None), function(x, k, bias), function(x, v, None)], -1)


@pytest.mark.parametrize("gains", [(1, 1, 1), (2**-24, 1, 2**24)])
def test_it_is_as_close_to_float64_as_three_linears(device, gains):
    inputs = inputs_of(device)
    parts = [gain * torch.randn(2, 300, N) for gain, N in zip(gains, WIDTHS, strict=True)]
    grad = torch.cat(parts, -1).to(device)
    right = with_grads(partial(apart, F.linear), inputs, grad, torch.float64)
    ours, three = (with_grads(f, inputs, grad) for f in (joint, partial(apart, linear)))
    assert torch.equal(ours[0], three[0])
    for own, other, exact in zip(ours[1:], three[1:], right[1:], strict=True):
        assert error(own, exact) < 1.05 * error(other, exact)


def test_the_same_bits_compiled_cast_again_or_from_stored_weights(device):
    x, *weights, bias = inputs = inputs_of(device)
    grad = torch.randn(2, 300, sum(WIDTHS), device=device)
    expected = with_grads(joint, inputs, grad)
    for function in (joint, partial(joint, keep_casts=False)):
        assert_same(with_grads(function, inputs, grad), expected)
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        assert_same(with_grads(compiled, inputs, grad), expected)
    stored = [stored_in_mxfp8(weight, "auto") for weight in weights]
    assert_same(with_grads(lambda x: joint(x, *stored, bias), [x], grad), expected[:2])
    first = with_grads(lambda *weights: joint(x, *weights, bias), weights, grad)
    assert_same(first[1:], expected[2:5])
