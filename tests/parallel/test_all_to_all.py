"""The public all-to-alls, against slices of what every rank holds and torchao's cast."""

import pytest
import torch
import torch.distributed as dist

from tests.oracle import error, rounded, torchao_cast
from tests.parallel.harness import Traffic, run_cases
from titan_mxfp8 import a2a_combine_hp_fwd_mxfp8_bwd as combine
from titan_mxfp8 import a2a_dispatch_mxfp8_fwd_hp_bwd as dispatch
from titan_mxfp8 import grouped_mm

# Rank s sends SPLITS[s][r] rows to rank r. Rank 1 sends nothing, and rank 2 receives nothing.
SPLITS = [[5, 33, 0], [0, 0, 0], [40, 1, 0]]


def splits():
    """What this rank receives, and what it sends."""
    return [row[dist.get_rank()] for row in SPLITS], SPLITS[dist.get_rank()]


def sent_and_received(device, D, dtype=torch.bfloat16):
    rank = dist.get_rank()
    blocks = [[torch.randn(n, D, device=device).to(dtype) for n in row] for row in SPLITS]
    return torch.cat(blocks[rank]), torch.cat([row[rank] for row in blocks])


def dispatch_is_mxfp8_forward_only(device, D, dtype):
    (x, arrives), (grad_x, grad) = (sent_and_received(device, D, dtype) for _ in range(2))
    with Traffic() as traffic:
        out = dispatch(x.requires_grad_(), *splits(), dist.group.WORLD)
    (sent,) = traffic.all_to_all
    assert sent < len(x) * (D + D // 32 + 16) or not len(x)
    assert (out.shape, out.dtype) == (arrives.shape, dtype)
    if len(arrives):
        values, scales = torchao_cast(arrives)
        assert torch.equal(out.qdata.view(torch.uint8), values.view(torch.uint8))
        assert torch.equal(out.scale.view(torch.uint8), scales)
        assert torch.equal(out.dequantize(torch.float32).double(), rounded(arrives))
    assert torch.equal(torch.autograd.grad(out, x, grad)[0], grad_x)


def combine_is_mxfp8_backward_only(device, D, dtype):
    (x, arrives), (grad_x, grad) = (sent_and_received(device, D, dtype) for _ in range(2))
    out = combine(x.requires_grad_(), *splits(), dist.group.WORLD)
    assert torch.equal(out, arrives)
    with Traffic() as traffic:
        out.backward(grad.T.contiguous().T)
    assert len(traffic.all_to_all) == 1
    assert x.grad.dtype == dtype and torch.equal(x.grad.double(), rounded(grad_x))


def around_grouped_mm(device):
    """One expert a rank. The same casts happen, but before the rows move."""
    (x, rows), (grad, grad_rows) = sent_and_received(device, 64), sent_and_received(device, 96)
    experts = torch.randn(3, 64, 96, device=device).bfloat16()
    w = experts[dist.get_rank()][None].requires_grad_()
    receives, sends = splits()
    arrived = dispatch(x.requires_grad_(), receives, sends, dist.group.WORLD)
    ends = torch.tensor([len(rows)], dtype=torch.int32, device=device)
    out = combine(grouped_mm(arrived, w, ends), sends, receives, dist.group.WORLD)
    actual = [out, *torch.autograd.grad(out, (x, w), grad)]

    at_home = grouped_mm(x, experts, torch.tensor(sends, device=device).cumsum(0).int())
    expected = [at_home, *torch.autograd.grad(at_home, x, grad)]
    expected += torch.autograd.grad(grouped_mm(rows, w, ends), w, grad_rows)
    for ours, theirs in zip(actual, expected, strict=True):
        assert error(ours, theirs) < 1e-3 if theirs.any() else torch.equal(ours, theirs)


def refusals(device, exchange):
    x, group = torch.zeros(3, 64, device=device), dist.group.WORLD
    for arguments, kind, message in [
        ((x[:, :40], [1] * 3, [1] * 3, group), ValueError, "multiple of 32.* it is 40"),
        ((x[None], [1] * 3, [1] * 3, group), ValueError, r"shaped \[T, D\]"),
        ((x.half(), [1] * 3, [1] * 3, group), TypeError, "float16"),
        ((x, [1] * 2, [1] * 3, group), ValueError, r"output_splits .* 3 ranks.* \[1, 1\]"),
        ((x, [1] * 3, [5, -1, -1], group), ValueError, r"input_splits .* \[5, -1, -1\]"),
        ((x, [1] * 3, [1, 1, 2], group), ValueError, "add up to the 3 rows"),
        ((x, [1] * 3, [1] * 3, None), TypeError, "group must be a ProcessGroup"),
    ]:
        with pytest.raises(kind, match=message):
            exchange(*arguments)


def both_refuse(device):
    refusals(device, dispatch)
    refusals(device, combine)


def test_on_three_ranks(device):
    kinds = [(32, torch.bfloat16), (1408, torch.bfloat16), (512, torch.float32)]
    directions = dispatch_is_mxfp8_forward_only, combine_is_mxfp8_backward_only
    cases = [(direction, *kind) for direction in directions for kind in kinds]
    run_cases(3, device, [*cases, (around_grouped_mm,), (both_refuse,)])
