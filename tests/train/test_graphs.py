"""A replayed step trains as an eager one does, bit for bit."""

from unittest import mock

import pytest
import torch

from tests.parallel.harness import run_nccl_world
from tests.titan.test_converter import checkpointing, degrees
from tests.worlds import losses, run_world, tiny_trainer
from titan_mxfp8.errors import UsageError
from titan_mxfp8.hosts.titan import graphs
from titan_mxfp8.hosts.titan.stopwatch import Stopwatch

GRAPH, PEERS = "--training.cuda_graph", "--mxfp8.exchange=peer_memory"
VALIDATE = "--validation.enable", "--validation.freq=4", "--validation.steps=1"


def trained(*options, bf16=False):
    """The losses, the state at the end, and the steps in which the model's Python ran."""
    trainer = tiny_trainer("--training.steps=7", "--debug.seed=0", *options, bf16=bf16)
    [model], steps = trainer.model_parts, set()
    model.register_forward_pre_hook(lambda *_: steps.add(trainer.step) if model.training else None)
    run = list(losses(trainer).values())
    state = [getattr(x, "_local_tensor", x).cpu() for x in model.state_dict().values()]
    return run, state, sorted(steps)


def check(options, steps_in_python, bf16=False):
    eager, ours = (trained(*options, *more, bf16=bf16) for more in ((), (GRAPH,)))
    assert ours[2] == steps_in_python, options
    torch.testing.assert_close(ours[1], eager[1], rtol=0, atol=0)
    assert ours[0] == pytest.approx(eager[0], rel=1e-6)  # a quotient, where eager has a product


def on_one_rank():
    check(["--training.global_batch_size=6", "--router.aux_loss=0.01", "--mxfp8.linears"], [1, 2])
    # Validation comes after the first step and the fourth.
    check(["--model.name=qwen3", *checkpointing("full"), *VALIDATE], [1, 2, 3, 5, 6])
    check(["--model.name=qwen3", "--model_args.moe_args.top_k=1"], [1, 2], bf16=True)


@pytest.mark.gpu
def test_one_rank():
    run_nccl_world(1, on_one_rank)


def on_two_ranks():
    job = [*degrees(ep=2), *checkpointing("full"), "--training.global_batch_size=8"]
    check([*job, PEERS, *VALIDATE, "--mxfp8.linears"], [1, 2, 3, 5, 6])
    for peers_ms, steps in ((10, [1, 2, 3, 4, 5]), (30, [1, 2, 3, 4, 5, 7])):
        with mock.patch.object(Stopwatch, "milliseconds", side_effect=[[20], [peers_ms]] * 2):
            check([*degrees(ep=2), "--model.name=qwen3"], steps)


def on_four_ranks():
    check([*degrees(ep=2), PEERS, "--model.name=qwen3", "--training.steps=4"], [1, 2])
    check([*degrees(tp=2, ep=2), PEERS, "--model.name=qwen3", "--training.steps=4"], [1, 2])


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "function"), [(2, on_two_ranks), (4, on_four_ranks)])
def test_with_fsdp_and_expert_parallelism(ranks, function):
    run_nccl_world(ranks, function)


def with_a_sync():
    trainer = tiny_trainer(GRAPH)
    trainer.model_parts[0].norm.register_forward_pre_hook(lambda _, x: x[0].sum().item() and None)
    with pytest.raises(UsageError, match=r"cannot be captured.*\n.*captur"):
        losses(trainer)


@pytest.mark.gpu
def test_a_model_that_waits_for_the_gpu_is_refused():
    run_nccl_world(1, with_a_sync)


def reasons():
    with mock.patch.object(graphs.logger, "warning") as warning:
        assert trained(GRAPH, "--training.steps=3")[2] == [1, 2, 3]
    warning.assert_any_call("training.cuda_graph has no effect: there is no GPU.")

    def on_a_gpu(*options, backend="hopper", bf16=False, more=()):
        trainer = tiny_trainer(*options, bf16=bf16)
        trainer.job_config.model.converters += more
        trainer.device = torch.device("cuda")
        with mock.patch.object(graphs, "backend_name", return_value=backend):
            return graphs._why_not(trainer)

    assert on_a_gpu(*degrees(ep=2)) is None and on_a_gpu(bf16=True, backend="reference") is None
    assert "Hopper" in on_a_gpu(backend="reference")
    assert "another converter" in on_a_gpu(more=["quantize.linear.float8"])
    assert "pipeline" in on_a_gpu(*degrees(pp=2))
    assert "all-to-all" in on_a_gpu(*degrees(ep=2), bf16=True)
    assert "all-to-all" in on_a_gpu(*degrees(ep=2), "--mxfp8.exchange=all_to_all")


def test_a_job_that_needs_the_host_runs_eagerly_and_says_why():
    run_world(2, reasons)
