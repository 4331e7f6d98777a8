"""What `compat` assumes of torch. Its patches are tested where they act."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from titan_mxfp8 import compat


@pytest.mark.parametrize(
    "watcher", [lambda: FlopCounterMode(display=False), torch.profiler.profile]
)
def test_a_watcher_is_seen(watcher):
    assert not compat.is_watched()
    with watcher():
        assert compat.is_watched()


def test_a_mode_misses_what_is_hidden():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter, compat.hidden_from_modes():
        x @ x
    assert counter.get_total_flops() == 0


def test_each_recomputation_gets_the_forward_results_in_order():
    seen = []

    def region(x):
        assert compat.may_be_recomputed()
        seen.append([compat.remembered(object) for _ in range(2)])
        return x.exp()

    out = checkpoint(region, torch.ones((), requires_grad=True), use_reentrant=False)
    out.backward(retain_graph=True)
    out.backward()
    forward, *again = seen
    assert [is_old for _, is_old in forward] == [False, False]
    assert again == [[(result, True) for result, _ in forward]] * 2
    assert not compat.may_be_recomputed() and not compat.remembered(object)[1]


def test_only_a_plain_backward_pass_fills_every_grad():
    x, seen = torch.ones((), requires_grad=True), []
    out = x.clone()
    out.register_hook(lambda _: seen.append(compat.fills_every_grad()))
    out.backward(retain_graph=True)
    out.backward(inputs=[x], retain_graph=True)
    torch.autograd.grad(out, x)
    assert seen == [True, False, False]


@pytest.mark.parametrize(
    ("kind", "place"),
    [("forward_pre", 0), ("forward", 1), ("full_backward_pre", 2), ("full_backward", 2)],
)
def test_a_module_s_hooks_are_found(kind, place):
    module = torch.nn.Identity()
    getattr(module, f"register_{kind}_hook")(print)
    assert list(compat.hooks_of(module)) == [[print] * (i == place) for i in range(3)]


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_leaf_s_hooks_are_found(register):
    leaf = torch.ones(1, requires_grad=True)
    assert not compat.has_gradient_hooks(leaf)
    getattr(leaf, register)(print)
    assert compat.has_gradient_hooks(leaf)
