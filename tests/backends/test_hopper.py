"""Each Hopper kernel against the reference, on the same operands, at small ragged shapes."""

from functools import partial
from itertools import chain

import pytest
import torch

from tests.oracle import error
from titan_mxfp8.backends import backend_name, reference, select
from titan_mxfp8.backends.reference import dequantize
from titan_mxfp8.formats import (
    ACTIVATIONS,
    Activation,
    Gating,
    OutputBias,
    Panels,
    Routing,
    Rows,
    TiedRows,
)
from titan_mxfp8.tools.rehearse.wire import holding_sms
from titan_mxfp8.weights.all_gather import place

pytestmark = pytest.mark.gpu
FORMS = [
    *[
        (Activation(kind), layout, False)
        for kind in ACTIVATIONS
        for layout in ("STRIPED", "UNGATED")
    ],
    (Activation("silu", 1.702, 1.5, 1.0), "INTERLEAVED", True),
    (Activation("silu", limit=1.5), "STRIPED", False),
    (Activation("gelu"), "STRIPED", True),
    (Activation("relu2", limit=1.5), "UNGATED", True),
]


@pytest.fixture
def hopper(cuda):
    if backend_name(cuda) != "hopper":
        pytest.skip("not a Hopper GPU")
    with cuda:
        yield select(cuda)


def spread(*shape, octaves=12, dtype=torch.bfloat16):
    """Normal values whose blocks differ in magnitude, so that tying has work to do."""
    exponents = torch.randint(-octaves, octaves + 1, (*shape[:-1], shape[-1] // 32))
    return (torch.randn(shape) * exponents.exp2().repeat_interleave(32, -1)).to(dtype)


def tied(x, length=512):
    """The reference's answer for `x` with the scales of each `length` values tied."""
    runs = [run.amax(-1, keepdim=True).expand_as(run) for run in x.scales.split(length // 32, -1)]
    scales = torch.cat(runs, -1)
    factors = dequantize(Rows(torch.ones_like(x.values), scales))
    return Rows((dequantize(x) / factors).to(x.values.dtype), scales)


def assert_equal(ours, expected):
    for a, b in zip(ours, expected, strict=True):
        assert torch.equal(a.view(torch.uint8), b.view(torch.uint8))


@pytest.mark.parametrize(("T", "K", "E"), [(1, 1, 1), (333, 3, 7), (2000, 8, 384), (40000, 8, 64)])
def test_route(hopper, T, K, E):
    ids = torch.randint(E, (T, K))
    assert_equal(hopper.route(ids, E), reference.route(ids, E))
    ids = (ids - 1).int()
    kept = int((ids >= 0).sum())
    assert_equal(hopper.route(ids, E, kept), reference.route(ids, E, kept))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(("T", "K", "E", "P"), [(0, 2, 2, 2), (333, 3, 1, 7), (5000, 8, 4, 64)])
def test_destinations_and_choices(hopper, T, K, E, P, dtype):
    scores, ids, results = torch.rand(T, K), torch.randint(E * P, (T, K), dtype=dtype), []
    for backend in (hopper, reference):
        counts, out = torch.ones(P, 5, dtype=torch.int32), torch.zeros(T * K, 2 * K + 3).int()
        ranks = backend.destinations(ids, E, counts)
        row_TK = backend.route(ranks, P, T * K).row_TK
        carriers = backend.write_choices(scores, ids, row_TK, E, out[:, 3:])
        results.append([ranks, counts, out, carriers])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("dim", "ranks"), [(0, 2), (1, 2), (1, 5), (1, 54), (2, 17)])
def test_shards_give_the_tiles_of_the_whole(hopper, dim, ranks, dtype):
    weights = [spread(3, 160, 544, dtype=dtype) * spread(3, 160, 32)[..., :1] for _ in range(9)]
    weights[2][1, 70, 40] = torch.nan
    expected, size = [reference.quantize_weight(w) for w in weights], weights[0].numel()
    scales = torch.zeros(ranks, 9 * size // 1024, dtype=torch.uint8)
    jobs = [
        [
            (
                w.chunk(ranks, dim)[rank].contiguous(),
                place(w.shape, dim, rank, ranks, i * size, i * size // 1024),
            )
            for i, w in enumerate(weights)
        ]
        for rank in range(ranks)
    ]
    by_rank = scales.new_zeros(ranks, 9 * size)
    for job, offer, values in zip(jobs, scales, by_rank, strict=True):
        hopper.cast_shards(job, offer, values)
    assert_equal(scales.amax(0).view(9, 3, 5, 17), [tiles.scales for tiles in expected])
    for rank, (job, values) in enumerate(zip(jobs, by_rank, strict=True)):
        hopper.cast_shards([part for part in job if part[1].cuts_tiles], scales.amax(0), values)
        own = [
            tiles.values.view(torch.uint8).chunk(ranks, dim)[rank].flatten() for tiles in expected
        ]
        assert_equal(values.view(9, size)[:, : len(own[0])], own)


@pytest.mark.parametrize("width", [32, 544, 1408, 8192, 17440])
def test_rows(hopper, width):
    x, ids = spread(77, width), torch.randint(-1, 5, (77, 3))
    routing = reference.route(ids, 5, int((ids >= 0).sum()))
    exact = reference.quantize(x)
    assert_equal(hopper.rows(x), tied(exact, width))
    assert_equal(hopper.rows(exact), tied(exact, width))

    expected = reference.quantize(x[routing.slot_R // 3])
    wire = torch.zeros(len(expected.values), width + width // 512 * 16 + 64, dtype=torch.uint8)
    out = Rows(wire[:, :width].view(torch.float8_e4m3fn), wire[:, width : width + width // 32])
    hopper.quantize_into(x, routing.row_TK, out)
    assert_equal(out, expected)
    for dtype in (torch.bfloat16, torch.float32):
        assert torch.equal(hopper.dequantize(out, dtype), dequantize(expected, dtype))
    hopper.quantize_into(x, routing.row_TK, TiedRows(*out))
    assert_equal(out, tied(expected, width))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 32, 32), (3, 96, 1056), (2, 608, 544)])
def test_weights_do_not_depend_on_where_they_are_cast(hopper, shape, dtype):
    sizes = spread(shape[0], 1, shape[2], octaves=6) * spread(shape[0], 1, shape[1], octaves=6).mT
    parts = [torch.randn(shape, dtype=dtype) * sizes for _ in range(2)]
    tiles = [hopper.quantize_weight(part) for part in parts]
    assert_equal(tiles[0], reference.quantize_weight(parts[0]))
    for forms in ({}, {"transposed": True}, {"plain": False, "transposed": True}):
        expected = [tied(w) for w in reference.weight(parts, **forms)]
        for given in (parts, tiles, [tiles[0], parts[1]]):
            assert_equal(chain(*hopper.weight(given, **forms)), chain(*expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("N", "C"), [(64, 32), (448, 1120), (288, 320), (160, 128)])
def test_matmul(hopper, N, C, dtype):
    offs = torch.tensor([1, 1, 130, 775, 792], dtype=torch.int32)
    a, grad = (hopper.rows(spread(800, n, octaves=3)) for n in (C, N))
    weights = hopper.weight([spread(5, N, C, octaves=3)], transposed=True)
    for left, w in zip((a, grad), weights, strict=True):
        assert error(*(b.matmul(left, w, Routing(offs), dtype) for b in (hopper, reference))) < 3e-3


def test_groups_whose_last_tiles_are_short_or_tall(hopper):
    sizes = [tiles * 128 + rest for tiles in (0, 1, 2, 5, 16, 33) for rest in (0, 1, 64, 65)]
    routing = Routing(torch.tensor(sizes).cumsum(0).int())
    a, (w,) = hopper.rows(spread(sum(sizes), 32)), hopper.weight([spread(len(sizes), 416, 32)])
    ours, right = (b.matmul(a, w, routing, torch.float32) for b in (hopper, reference))
    assert ((ours - right).norm(dim=1) / right.norm(dim=1)).max() < 3e-3


def weight_grads(hopper, a, bs, routing, parts, dtype, accumulate=False):
    """Ours and the reference's, each from its own `b`. No parts: not flipped."""
    if not isinstance(bs[0], Panels):
        bs = [
            backend.panels(b, a, routing)
            for backend, b in zip((hopper, reference), bs, strict=True)
        ]
    E, N, C = len(routing.offs_E), a.values.shape[1], bs[1].values.shape[1]
    shape = (parts, C // parts, N) if parts else (1, N, C)
    outs = torch.full((2, E, *shape), 1.0 if accumulate else torch.nan, dtype=dtype)
    for backend, b, out in zip((hopper, reference), bs, outs, strict=True):
        backend.weight_grad(a, b, routing, out.unbind(1), flip=parts > 0, accumulate=accumulate)
    return outs


@pytest.mark.parametrize("parts", [0, 1, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("N", "C"), [(32, 64), (1120, 448), (160, 320)])
def test_weight_grads(hopper, N, C, dtype, parts):
    offs = torch.tensor([1, 1, 130, 775, 792], dtype=torch.int32)
    a, b = (hopper.rows(spread(800, n, octaves=3)) for n in (N, C))
    assert error(*weight_grads(hopper, a, (b, b), Routing(offs), parts, dtype)) < 3e-3


@pytest.mark.parametrize("top_k", [1, 3, 4, 7])
def test_gemms_gather_tokens(hopper, top_k):
    routing = hopper.route(torch.randint(3, (500, top_k)), 3)
    wire = torch.full((500, 736), 255, dtype=torch.uint8)  # NaN around the tokens
    a = TiedRows(wire[:, :672].view(torch.float8_e4m3fn), wire[:, 672:693])
    hopper.quantize_into(spread(500, 672, octaves=3), None, a)
    b = hopper.rows(spread(500 * top_k, 320, octaves=3))
    (w,) = hopper.weight([spread(3, 416, 672, octaves=3)])
    pair = (x.matmul(a, w, routing, torch.bfloat16, gather=True) for x in (hopper, reference))
    assert error(*pair) < 3e-3
    for parts in range(3):
        assert error(*weight_grads(hopper, a, (b, b), routing, parts, torch.float32, True)) < 3e-3


@pytest.mark.parametrize("top_k", [3, 7, 41, 255])
def test_each_of_two_million_slots_finds_its_token(hopper, top_k):
    T = 2**21 // top_k
    routing, a = hopper.route(torch.randint(5, (T, top_k)), 5), hopper.rows(spread(T, 32))
    (w,) = hopper.weight([spread(5, 32, 32)])
    rows = TiedRows(*(x.view(torch.uint8)[routing.slot_R // top_k].view(x.dtype) for x in a))
    gathered = hopper.matmul(a, w, routing, torch.bfloat16, gather=True)
    assert torch.equal(gathered, hopper.matmul(rows, w, routing, torch.bfloat16))


@pytest.mark.parametrize("rows_below", [1, 250, 500])
def test_gathered_tokens_may_lie_across_a_multiple_of_4_gib(hopper, rows_below):
    routing, a = hopper.route(torch.randint(3, (500, 2)), 3), hopper.rows(spread(500, 672))
    b, (w,) = hopper.rows(spread(1000, 320)), hopper.weight([spread(3, 416, 672)])
    memory = torch.empty(2**32 + 2**20, dtype=a.values.dtype)
    start = -(memory.data_ptr() + rows_below * 672) % 2**32
    across = TiedRows(memory[start:][: 500 * 672].view(500, 672).copy_(a.values), a.scales)

    def products(a):
        grad = torch.empty(3, 672, 320)
        hopper.weight_grad(a, hopper.panels(b, a, routing), routing, [grad])
        return hopper.matmul(a, w, routing, torch.float32, gather=True), grad

    assert_equal(products(across), products(a))


def test_a_weight_grad_keeps_rows_whose_magnitudes_cancel(hopper):
    factors = torch.randint(-60, 61, (700, 1)).exp2()
    a, b = hopper.rows(torch.randn(700, 96) * factors), hopper.rows(torch.randn(700, 64) / factors)
    out = torch.empty(1, 96, 64)
    hopper.weight_grad(a, hopper.panels(b, a, Routing()), Routing(), [out])
    assert error(out[0], dequantize(a).double().T @ dequantize(b).double()) < 3e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gemm_scatters_rows(hopper, dtype):
    routing = hopper.route(torch.randint(3, (500, 1)), 3)
    a, (w,) = hopper.rows(spread(500, 160)), hopper.weight([spread(3, 416, 160)])
    rows = hopper.matmul(a, w, routing, dtype)
    assert torch.equal(hopper.matmul(a, w, routing, dtype, scatter=True)[routing.slot_R], rows)


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(("activation", "layout", "biased"), FORMS)
def test_activations_and_combine(hopper, before, activation, layout, biased):
    T, K, E, H = 900, 3, 4, 800
    P = H if layout == "UNGATED" else 2 * H
    ids = torch.randint(-1, E, (T, K))
    ids[70:][ids[70:] == 1] = 2  # groups of under one panel, and of more than two runs
    routing = hopper.route(ids, E, R := int((ids >= 0).sum()))
    gating = Gating(
        torch.rand(T, K), before, activation, layout, torch.randn(E, P) if biased else None
    )
    pre, grad = torch.randn(R, P).bfloat16(), spread(R, H, octaves=2)
    partners = tuple(hopper.rows(spread(T, 64, octaves=3)) for _ in range(2))
    hidden = [b.activate(pre, routing, gating) for b in (hopper, reference)]
    ours, right = (
        b.activate_backward(grad, pre, routing, gating, partners) for b in (hopper, reference)
    )
    for a, b in (hidden, (ours.pre_RP, right.pre_RP)):
        assert error(dequantize(a), dequantize(b)) < 2e-3  # the fast sigmoid flips a few roundings
        assert torch.equal(a.scales, tied(a).scales)
    for a, *bs in zip(partners, ours[1:3], right[1:3], strict=True):
        assert error(*weight_grads(hopper, a, bs, routing, 0, torch.float32)) < 2e-3
    assert error(ours.scores_TK, right.scores_TK) < 1e-5
    assert not biased or error(ours.bias_EP, right.bias_EP) < 3e-3
    assert_equal(hopper.activate_backward(grad, pre, routing, gating, None).pre_RP, ours.pre_RP)
    for dtype in (torch.bfloat16, torch.float32):
        assert torch.equal(*(b.combine(grad, routing, dtype) for b in (hopper, reference)))


@pytest.mark.parametrize("scored", [False, True])
@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float32, TiedRows])
def test_the_output_bias_with_spare_rows(hopper, scored, kind):
    T, K, E, D = 300, 35, 5, 800
    ids = torch.randint(-40, E, (T, K)).clamp_(min=-1)
    ids[ids == 1], ids[7] = 2, -1
    routing = hopper.route(ids, E, T * K)
    bias = OutputBias(torch.randn(E, D), torch.rand(T, K) if scored else None)
    rows, grad = spread(T * K, D, octaves=2).bfloat16(), spread(T, D, octaves=2)
    grad = hopper.rows(grad) if kind is TiedRows else grad.to(kind)
    ours, right = (b.combine(rows, routing, torch.float32, bias) for b in (hopper, reference))
    assert error(ours, right) < 1e-6
    sparse = hopper.combine(rows, routing, torch.float32, bias, torch.zeros_like(ours))
    assert torch.equal(sparse, ours)
    for ours, right in zip(
        *(b.output_bias_grads(grad, routing, bias) for b in (hopper, reference)), strict=True
    ):
        assert ours is right is None or error(ours, right) < 1e-5


def test_a_gemm_beside_held_sms_and_another_gemm_gives_the_same_bits(hopper, cuda):
    routing = hopper.route(torch.randint(8, (9000, 2)), 8)
    a, (w,) = hopper.rows(spread(9000, 544)), hopper.weight([spread(8, 1120, 544)])
    multiply = partial(hopper.matmul, a, w, routing, torch.bfloat16, gather=True)
    expected, results = multiply(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), holding_sms(cuda, 0.005):
        pass
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 10:
        with torch.cuda.stream(stream):
            results.append(multiply())
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)
