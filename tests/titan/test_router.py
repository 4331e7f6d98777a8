import copy

import pytest
import torch

from tests.titan import models
from titan_mxfp8 import convert
from titan_mxfp8.hosts.titan import router


@pytest.mark.parametrize(
    ("T", "E", "K"), [(0, 4, 2), (1, 1, 1), (77, 3, 3), (1000, 33, 6), (130, 384, 8), (3, 5000, 2)]
)
def test_top_k_with_ties_nans_and_infinities(device, T, E, K):
    scores = torch.randn(T, E).mul(4).round()
    scores[::3, ::2], scores[1::7], scores[2::5, -1] = -torch.inf, -torch.inf, torch.nan
    rows = scores.nan_to_num(torch.inf, neginf=-torch.inf).tolist()
    expected = [sorted(range(E), key=lambda e: -row[e])[:K] for row in rows]
    ids, counts = router.top_k(scores.to(device), K)
    assert ids.tolist() == expected
    assert counts.tolist() == [sum(e in chosen for chosen in expected) for e in range(E)]


@pytest.mark.parametrize(
    "options",
    [
        {"score_func": "softmax"},
        {"score_func": "sigmoid", "route_norm": True, "route_scale": 2.5, "gate_bias": True},
        {"num_expert_groups": 4, "num_limited_groups": 2},
        {"_debug_force_load_balance": True},
    ],
)
def test_routes_as_stock_does(device, options, monkeypatch):
    histc = torch.histc  # which takes no integers on a CPU
    monkeypatch.setattr(torch, "histc", lambda ids, **bins: histc(ids.float(), **bins))
    stock = models.moe(num_experts=16, top_k=3, **options).to(device)
    x, bias = torch.randn(200, 64, device=device), torch.randn(16, device=device) / 10
    results = []
    for moe in (stock, convert(copy.deepcopy(stock))):
        scores, ids, counts = moe.router(x, bias)
        by_expert = x.new_zeros(200, 16).scatter(1, ids, scores)
        by_expert.backward(x[:, :16])
        results.append([by_expert, counts.long(), moe.router.gate.weight.grad])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
