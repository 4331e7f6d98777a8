"""A replay does what the code that it stands for would. Most tests need no GPU."""

import gc
import logging
import threading
import weakref
from contextlib import nullcontext
from functools import partial
from itertools import count

import pytest
import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from tests.dry import dry_hopper
from tests.oracle import assert_same, layer_inputs, with_grads
from titan_mxfp8 import compat, grouped_mm, linear, routed_experts
from titan_mxfp8.backends import hopper, reference, replay
from titan_mxfp8.backends.replay import replayed
from titan_mxfp8.exchange.interface import Piece
from titan_mxfp8.formats import E4M3, Gating, Rows, TiedRows
from titan_mxfp8.layer import backward, passes
from titan_mxfp8.layer.adapted import adapted_experts
from titan_mxfp8.layer.adapter import Adapter
from titan_mxfp8.layer.experts import Weights
from titan_mxfp8.layer.joint import joint_linears
from titan_mxfp8.layer.linear import apply_linear
from titan_mxfp8.layer.options import Options
from titan_mxfp8.layer.router import softmax_top_k
from titan_mxfp8.layer.unfused import unfused_experts
from titan_mxfp8.ops import library
from titan_mxfp8.weights.projection import Policy

streams = count(1)


@pytest.fixture(autouse=True)
def eager_to_record(monkeypatch):
    monkeypatch.setattr(replay, "SIGHTINGS", 2)


@pytest.fixture
def dry():
    with dry_hopper() as driver:
        driver.stream = next(streams)  # so no plan of another test fits
        yield driver


class Arena(TorchFunctionMode):
    """Keeps each new tensor. Given those of another run, it puts them in its own ones' place."""

    def __init__(self, earlier=None):
        super().__init__()
        self.made, self.earlier = [], earlier and iter(earlier.made)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "namespace", None) == "titan_mxfp8":
            with self:  # to see inside it
                return function.redispatch(DispatchKeySet(DispatchKey.CPU), *args)
        result = function(*args, **kwargs or {})
        given = [compat.storage_id(x) for x in args if isinstance(x, torch.Tensor)]
        is_new = isinstance(result, torch.Tensor) and compat.storage_id(result) not in given
        if is_new and result.numel() and function.__name__ not in ("__get__", "set_"):
            if self.earlier:
                own = next(self.earlier)
                if function.__name__ == "flatten":  # a plan repeats the copy inside it
                    own = own.view(result.shape)
                assert layouts([own]) == layouts([result])
                result.data = own
            self.made.append(result.detach())
        return result


def layouts(tensors):
    return [(x.shape, x.stride(), x.dtype) for x in tensors]


def places(result):
    if isinstance(result, torch.Tensor):
        return result.data_ptr(), layouts([result])
    return (type(result), [*map(places, result)]) if isinstance(result, tuple | list) else result


def check(dry, function, make, *, is_planned=True):
    """After a warm-up on other tensors, a call does to the byte what a direct one does."""
    held = [make() for _ in range(3)]
    for arguments in held[1:]:
        function(*arguments)
    dry.launches, dry.direct = [], 0
    with Arena() as arena:
        result = function(*held[0])
    launches, dry.launches = dry.launches, []
    assert launches and (not dry.direct) == is_planned
    with replay.paused(), Arena(arena):
        expected = function(*held[0])
    assert (launches, places(result)) == (dry.launches, places(expected))


def trained(function, *inputs):
    """`torch.autograd.grad` would switch the arena off."""
    out = function(*inputs)
    leaves = tuple(x for x in inputs if x.requires_grad)
    outs = tuple(out) if isinstance(out, list) else (out,)
    given = tuple(x.detach() for x in outs)
    grads = _engine_run_backward(outs, given, False, False, leaves, False, False)
    return out, grads


def leaf(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device, dtype=dtype).requires_grad_()


def offs(device):
    return torch.randint(41, (3,), device=device).sort().values.int()


def unaligned(device):
    return leaf(device, 40, 65).detach()[:, 1:].requires_grad_()


def recomputed(x, first, second):
    return checkpoint(lambda: linear(linear(x, first), second), use_reentrant=False)


def recast(x, weight):
    return apply_linear(x, weight, None, Options(policy=Policy(keep_casts=False)))


def joint(x, *weights):
    return joint_linears(x, weights, [None] * 3, Options())


def scores_of(logits):
    return softmax_top_k(logits, 3, True, "auto")[0]


def adapted(x, scores, ids, gate_up, down, *factors):
    adapters = [Adapter(factors[i].mT, factors[i + 1], 2.0) for i in (0, 2)]
    weights = Weights(gate_up.detach(), None, down.detach())
    return adapted_experts(x, scores, ids, weights, Options(), *adapters)


def adapted_inputs(on):
    routed = leaf(on, 40, 64), *leaf(on, 40, 3, dtype=torch.float32).detach().topk(2)
    matrices = leaf(on, 3, 192, 64).detach(), leaf(on, 3, 64, 96).detach()
    return [*routed, *matrices, *[leaf(on, 3, width, 8) for width in (64, 192, 96, 64)]]


PRODUCTS = {
    "joint": (joint, lambda on: [leaf(on, n, 64) for n in (40, 1024, 512, 96)]),
    "router": (scores_of, lambda on: [leaf(on, 40, 12)]),
    "adapted": (adapted, adapted_inputs),
    "linear": (linear, lambda on: [leaf(on, 40, 64), leaf(on, 96, 64)]),
    "fp32": (linear, lambda on: [leaf(on, 2, 20, 64, dtype=torch.float32), leaf(on, 96, 64)]),
    "frozen": (linear, lambda on: [leaf(on, 40, 64), leaf(on, 96, 64).detach()]),
    "first": (linear, lambda on: [leaf(on, 40, 64).detach(), leaf(on, 96, 64)]),
    "unaligned": (linear, lambda on: [unaligned(on), leaf(on, 96, 64)]),
    "recast": (recast, lambda on: [leaf(on, 40, 64), leaf(on, 96, 64)]),
    "recomputed": (recomputed, lambda on: [leaf(on, n, 64) for n in (40, 64, 96)]),
    "grouped": (grouped_mm, lambda on: [leaf(on, 40, 64), leaf(on, 3, 64, 96), offs(on)]),
    "first columns": (
        grouped_mm,
        lambda on: [leaf(on, 40, 64).detach(), leaf(on, 3, 96, 64).mT, offs(on)],
    ),
    "columns": (grouped_mm, lambda on: [leaf(on, 40, 64), leaf(on, 3, 96, 64).mT, offs(on)]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(dry, name):
    function, make = PRODUCTS[name]
    check(dry, partial(trained, function), partial(make, "cpu"))


def in_pieces(x, gate, up, down, bias, keeps):
    piece, gating = Piece((32, 96)), Gating()
    routing = hopper.route(x.new_zeros(40, 2, dtype=torch.int32), 2)
    first, second = Weights(gate, up, down).projections(Policy())
    matrix, (cast, _) = first.cast(hopper, keeps)[1], second.cast(hopper, False)
    rows = hopper.rows(x)
    return [
        passes.down(hopper, rows, routing, gating, cast if keeps else second.matrix(), bias, piece),
        passes.through_gate_up(hopper, rows, matrix, routing, piece),
    ]


@pytest.mark.parametrize("keeps", [False, True])
def test_a_piece_of_a_reply(dry, keeps):
    def make():
        weights = [torch.randn(2, *shape) for shape in ((32, 128), (32, 128), (128, 64), (128,))]
        return [torch.randn(80, 64), *weights, keeps]

    check(dry, partial(replayed(lambda _, *given: in_pieces(*given)), hopper), make)


def test_a_split_backward_pass(dry, monkeypatch):
    def split(x, weight):
        out = linear(x, weight)
        with torch.no_grad():
            return [out.grad_fn.apply(out.detach()) for _ in range(2)]

    monkeypatch.setattr(backward, "is_split", lambda: True)
    check(dry, split, partial(PRODUCTS["linear"][1], "cpu"))


def test_each_op_behind_the_dispatcher(dry, monkeypatch):
    def make():
        inputs = layer_inputs("cpu", dtype=torch.float32)
        return [x.requires_grad_(x.is_floating_point()) for x in inputs]

    monkeypatch.setattr(library, "is_watched", lambda: True)
    check(dry, partial(trained, routed_experts), make)


@replayed
def cast_into(backend, x, out):
    backend.quantize_into(x, None, out)
    return out, None, [out.scales[1:].view(torch.int8), x[2:], backend.rows(x).values[1:], 3]


def wire(gap=0):
    """Values and scales as strided views of one buffer."""
    buffer = torch.empty(9, 96, dtype=torch.uint8)[1:]
    return TiedRows(buffer[:, :64].view(E4M3), buffer[:, 64 + gap : 66 + gap])


def test_inputs_that_share_a_buffer_and_results_that_hold_inputs(dry):
    def apart():
        return TiedRows(wire().values, wire().scales)

    for out in (wire, partial(wire, 16), apart, lambda: Rows(*wire())):
        check(dry, partial(cast_into, hopper), lambda out=out: [torch.ones(8, 64), out()])
    x, out = torch.ones(8, 64), wire()
    assert cast_into(hopper, x, out)[0].values is out.values


@replayed
def cast_two(backend, first, second):
    return backend.rows(first), backend.rows(second)


def test_a_plan_serves_only_its_own_kind_of_input(dry):
    def pair(cut):
        return lambda: [torch.ones(8, 64), cut(torch.ones(8 * 128 + 4))]

    for make in (
        lambda: [torch.ones(8, 64)] * 2,
        pair(lambda flat: flat[:512].view(8, 64)),
        pair(lambda flat: flat[1:513].view(8, 64)),
        pair(lambda flat: flat[:1024].view(8, 128)[:, :64]),
        pair(lambda flat: flat[:512].view(8, 64).bfloat16()),
    ):
        dry.direct = 0
        cast_two(hopper, *make())
        assert dry.direct
        check(dry, partial(cast_two, hopper), make)


def test_no_plan_serves_another_stream_or_thread_or_a_capture(dry):
    def is_direct():
        dry.direct = 0
        cast_two(hopper, torch.ones(8, 64), torch.ones(8, 64))
        return bool(dry.direct)

    assert [is_direct() for _ in range(3)] == [True, True, False]
    thread = threading.Thread(target=is_direct)
    thread.start()
    thread.join()
    assert dry.direct
    dry.is_capturing = True
    assert all(is_direct() for _ in range(3))
    dry.is_capturing, dry.stream = False, next(streams)
    assert [is_direct() for _ in range(3)] == [True, True, False]


STRANGER = torch.ones(8, 64)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda backend, x: backend.rows(STRANGER), "an address that lies in 0"),
        (lambda backend, x: (backend.rows(x), STRANGER), "a Tensor that it was not given"),
        (lambda backend, x: backend.rows(x[: int(x[0, 0])]), "calls aten._local_scalar_dense"),
        (lambda backend, x: backend.rows(x.sin()), "calls aten.sin"),
        (lambda backend, x: (backend.rows(x), x.new_empty(3)), "a kernel that a plan cannot see"),
    ],
)
def test_what_a_plan_cannot_repeat_is_run_each_time(dry, caplog, function, reason):
    with caplog.at_level(logging.INFO):
        check(dry, partial(replayed(function), hopper), lambda: [STRANGER + 1], is_planned=False)
    assert caplog.text.count(reason) == 1


@pytest.mark.parametrize(
    ("run_on", "argument"),
    [("auto", 1), (reference, 1), (hopper, object()), (hopper, torch.ones(0))],
)
def test_other_runners_and_arguments_pass_through(dry, run_on, argument):
    calls = []
    function = replayed(lambda run_on, argument: calls.append(run_on))
    for _ in range(4):
        function(run_on, argument)
    assert calls == [run_on] * 4


def test_bad_input_is_still_refused(dry):
    x, weight = leaf("cpu", 40, 64), leaf("cpu", 96, 64)
    for _ in range(3):
        linear(x, weight)
    with pytest.raises(ValueError, match="x must be shaped"):
        linear(x[:, :32], weight)
    with pytest.raises(TypeError, match="weight must be"):
        linear(x, weight.half())


def test_a_replay_frees_as_it_goes_and_keeps_nothing(dry, monkeypatch):
    @replayed
    def chain(backend, x):
        for _ in range(4):
            x = backend.dequantize(backend.rows(x), torch.float32)
        return x

    def empty(*layout):
        alive.add(new := allocate(*layout))
        peaks.append(len(alive))
        return new

    allocate, alive, peaks = compat.empty_on_current_gpu, weakref.WeakSet(), []
    monkeypatch.setattr(compat, "empty_on_current_gpu", empty)
    gc.disable()
    try:
        seen = [weakref.ref(t) for _ in range(3) for t in [torch.ones(8, 64)] if [chain(hopper, t)]]
        assert (max(peaks), len(alive), [ref() for ref in seen]) == (3, 0, [None] * 3)
    finally:
        gc.enable()


def test_old_keys_are_forgotten(dry, monkeypatch):
    monkeypatch.setattr(replay, "MOST_KEYS", 2)
    function = replayed(lambda backend, x: backend.rows(x))
    for rows in (1, 1, 1, 2, 3, 1):
        function(hopper, torch.ones(rows, 64))
    assert dry.direct == 5


def unfused(x, scores, ids, gate, up, down):
    weights = Weights(None, up, down)
    return unfused_experts(x, scores, ids, weights, Options(), torch.relu) + gate.sum()


def with_matrices(*inputs):
    """Every input needs a gradient."""
    return adapted(*inputs) + inputs[3].sum() + inputs[4].sum()


LAYERS = {
    "experts": (routed_experts, layer_inputs),
    "unfused": (unfused, layer_inputs),
    "adapted": (with_matrices, adapted_inputs),
    "joint": (lambda *inputs: torch.cat(joint(*inputs), 1), PRODUCTS["joint"][1]),
}


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["eager", "dispatcher", "side stream", "compiled"])
@pytest.mark.parametrize("name", PRODUCTS | LAYERS)
def test_replays_give_the_same_bits(cuda, name, how, monkeypatch):
    (function, make), held = (PRODUCTS | LAYERS)[name], []
    monkeypatch.setattr(library, "is_watched", lambda: how == "dispatcher")
    torch.compiler.reset()
    tested = torch.compile(function, backend="aot_eager") if how == "compiled" else function
    with torch.cuda.stream(torch.cuda.Stream()) if how == "side stream" else nullcontext():
        for _ in range(5):
            inputs = make(cuda)
            with replay.paused():
                grad = torch.randn_like(function(*inputs))
                expected = with_grads(function, inputs, grad)
            held += inputs, with_grads(tested, inputs, grad)  # so the addresses are new
            assert_same(held[-1], expected)


@pytest.mark.gpu
def test_a_graph_captured_after_replays_keeps_its_own_addresses(cuda):
    inputs, grad = [leaf(cuda, 40, 64), leaf(cuda, 96, 64)], leaf(cuda, 40, 96).detach()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            with_grads(linear, inputs, grad)
        with torch.cuda.graph(graph, stream=stream):
            captured = with_grads(linear, inputs, grad)
        inputs[0].detach().normal_()
        expected = with_grads(linear, inputs, grad)
        graph.replay()
        assert_same(captured, expected)
