"""The model of the wire, and the split of a step."""

import pytest
import torch

from titan_mxfp8.tools.rehearse import mirror
from titan_mxfp8.tools.rehearse.breakdown import HOST, WIRE, Kernel, exposed_tokens_ms, split
from titan_mxfp8.tools.rehearse.wire import LATENCY, Wire, holding_sms


@pytest.mark.parametrize(
    ("ranks", "nvlink", "network"),
    [(range(8), 7, 0), (range(16), 15 * 7 / 8, 15 / 8), (range(0, 64, 8), 0, 7), ([0], 0, 0)],
)
def test_a_ring_uses_the_network_cards_of_all_its_ranks(ranks, nvlink, network):
    assert Wire().ring(0, ranks, 1) == {"nvlink": nvlink, "network": network}


def test_an_all_to_all_sends_nothing_to_itself():
    assert Wire(2).direct(0, range(4), [1, 2, 4, 8]) == {"nvlink": 2, "network": 12}


def test_the_slower_link_sets_the_time():
    load = {"nvlink": 350e9, "network": 90e9}
    assert Wire().seconds(load) == 2 + LATENCY["network"]
    assert Wire(network=22.5).seconds(load) == 4 + LATENCY["network"]
    assert Wire(network=900).seconds(load) == 1 + LATENCY["nvlink"]
    assert Wire(takes_time=False).seconds(load) == 0


def test_only_the_wire_that_nothing_hides_counts():
    kernels = [
        Kernel("void hold<false, false>(long long*, long long)", 0, 10),
        Kernel("void grouped_gemm<(Mode)0, true, bf16>(TensorMap)", 2, 5),
        Kernel("void combine<bf16>(bf16 const*)", 6, 2),
        Kernel("nvjet_tst_128x256", 15, 1),
    ]
    parts = {kind: ms for kind, ms in split(kernels, 14).items() if ms}
    ours = {"MXFP8 GEMMs": 4.5, "other MXFP8 kernels": 1.5}
    assert parts == {**ours, "other GEMMs": 1, WIRE: 4, HOST: 3}


def test_tokens_are_exposed_while_only_transfers_run():
    kernels = [
        Kernel("void hold<true, true>(long long*, long long)", 1, 0.5),  # tokens, from 1 to 9
        Kernel("void fetch_sums<bf16>(Outbox const*)", 2, 3),
        Kernel("void hold<true, false>(long long*, long long)", 5, 4),
        Kernel("void grouped_gemm<(Mode)0, true, bf16>(TensorMap)", 0, 3),
        Kernel("void combine<bf16>(bf16 const*)", 7, 0.5),
        Kernel("void hold<false, false>(long long*, long long)", 8, 12),  # a gather's
    ]
    assert exposed_tokens_ms(kernels) == 5.5


def milliseconds(cuda, rate, work_seconds):
    """A collective of 0.4 GB, then so much other work before the wait for it."""
    group = mirror.Mirror(range(2), Wire(nvlink=rate), mirror.no_bytes())
    rows, out = torch.arange(2 * 10**8, device=cuda).view(2, -1)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):
        start.record()
        work = group.alltoall_base(out, rows, [], [])
        with holding_sms(cuda, work_seconds, sms=100):
            pass
        work.wait()
        end.record()
    assert torch.equal(out, rows)
    return start.elapsed_time(end)


@pytest.mark.gpu
def test_half_the_rate_doubles_an_exposed_collective_and_other_work_hides_it(cuda):
    times = [milliseconds(cuda, *case) for case in ((2, 0), (1, 0), (2, 0.3))]
    print("exposed, at half the rate, beside 300 ms of work:", times)
    assert times == pytest.approx([200, 400, 300], rel=0.1)
