from functools import partial

import pytest
import torch

from tests.layer.test_experts import assert_no_worse_than_plain_mxfp8
from tests.oracle import hidden, layer_inputs, moe
from titan_mxfp8.layer.experts import Weights
from titan_mxfp8.layer.options import Options
from titan_mxfp8.layer.unfused import unfused_experts

SWIGLU = partial(hidden, gated=True, interleaved=False)


def inputs_of(device, **sizes):
    x, scores, ids, gate, up, down = layer_inputs(device, **sizes)
    return [x, scores, ids, torch.cat([gate, up], 1), down]


@pytest.mark.parametrize(("before", "top_k"), [(False, 2), (True, 1)])
def test_layer_bound(device, before, top_k):
    def ours(x, scores, ids, gate_up, *rest):
        weights, options = Weights(gate_up, None, *rest), Options(score_before_experts=before)
        return unfused_experts(x, scores, ids, weights, options, SWIGLU)

    def oracle(x, scores, ids, gate_up, *rest, **options):
        return moe(x, scores, ids, gate_up, None, *rest, before=before, **options)

    def make_inputs():
        biases = [torch.randn(4, width, device=device).bfloat16() for width in (192, 64)]
        return [*inputs_of(device, T=1024, K=top_k), *biases]

    assert_no_worse_than_plain_mxfp8(ours, oracle, make_inputs)
