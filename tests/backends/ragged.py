"""Launches every Hopper kernel on small ragged shapes, for compute-sanitizer to watch."""

import torch

import titan_mxfp8
from tests.oracle import layer_inputs, with_grads
from titan_mxfp8 import Activation
from titan_mxfp8.backends import hopper
from titan_mxfp8.exchange import pieces
from titan_mxfp8.layer.experts import Weights, apply_experts
from titan_mxfp8.layer.options import Options
from titan_mxfp8.tools.rehearse import mirror
from titan_mxfp8.tools.rehearse.wire import Wire
from titan_mxfp8.weights.all_gather import place
from titan_mxfp8.weights.projection import Policy


def gpt_oss(x, scores, ids, *weights):
    options = Options(Activation("silu", 1.702, 2.0, 1.0), policy=Policy(keep_casts=False))
    return apply_experts(x, scores, ids, Weights(*weights, interleaved=True), options)


def ungated(x, scores, ids, *weights):
    return apply_experts(x, scores, ids, Weights(None, *weights), Options(Activation("gelu")))


def by_peers(x, scores, ids, *weights):
    options = Options(exchange="peer_memory", most_tokens=700)
    return apply_experts(x, scores, ids, Weights(*weights), options, torch.distributed.group.WORLD)


def main():
    hopper._resident_blocks = lambda device: 4  # so that each block takes several tiles
    for top_k, dtype in ((2, torch.bfloat16), (1, torch.float32)):
        x, _, ids, *_ = inputs = layer_inputs("cuda", 701, 544, 288, 3, top_k, dtype)
        ids[ids == 1] = 2
        with_grads(titan_mxfp8.routed_experts, inputs, torch.randn_like(x))

    x, scores, ids, gate, up, down = layer_inputs("cuda", T=45, D=96, H=32, E=3)
    fused = torch.cat([gate, up], 1)
    with_grads(gpt_oss, [x, scores, ids, fused, None, down, fused[..., 0], down[..., 0]], x)
    with_grads(ungated, [x, scores, ids, up, down, up[..., 0], down[..., 0]], x)
    counts = torch.zeros(3, 2, dtype=torch.int32, device="cuda")
    row_TK = hopper.route(hopper.destinations(ids, 1, counts), 3, 90).row_TK
    hopper.write_choices(scores, ids, row_TK, 1, counts.new_empty(90, 4))
    shards = [(down[:, 7:14].contiguous(), place(down.shape, 1, 1, 14, 0, 0))]
    tiles, values = (counts.new_zeros(size, dtype=torch.uint8) for size in (9, 3 * 7 * 32))
    hopper.cast_shards(shards, tiles, values)
    offs = torch.tensor([1, 1, 40], dtype=torch.int32, device="cuda")
    with_grads(titan_mxfp8.grouped_mm, [x, down, offs], x[:, :32])
    with_grads(titan_mxfp8.linear, [x, gate[0]], x[:, :32])
    hopper.dequantize(hopper.quantize(torch.randn(96, 40, device="cuda").mT), torch.bfloat16)
    hopper.rows(torch.randn(3, 8224, device="cuda"))
    hopper.weight([hopper.quantize_weight(gate)], transposed=True)
    for along in "MK":
        scales = torch.ones(45, 44, dtype=torch.uint8, device="cuda")
        titan_mxfp8.blocked_scales(scales, offs, along)

    pieces.STEP, pieces.FOR_PEERS = 32, 1
    mirror.join(3, Wire(takes_time=False))
    x, scores, ids, *weights = layer_inputs("cuda", T=650, D=160, H=32, E=6, K=3)
    biases = [weights[2][:2, :size, 0] for size in (64, 160)]
    with_grads(by_peers, [x, scores, ids, *(w[:2] for w in weights), *biases], x)
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
