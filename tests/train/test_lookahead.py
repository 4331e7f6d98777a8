"""A step's start does not wait for the step before it, and changes no loss."""

from unittest import mock

import pytest
import torch

from tests.parallel.harness import run_nccl_world
from tests.worlds import losses, tiny_trainer
from titan_mxfp8.hosts.titan import trainer as extension

TWO_MICROBATCHES = "--training.global_batch_size=4", "--training.steps=4"


def with_a_busy_gpu():
    """The losses, and whether the GPU was still at older work as each forward pass began."""
    trainer, is_ahead, busy = tiny_trainer(*TWO_MICROBATCHES, "--metrics.log_freq=4"), [], []

    def delay(*_):
        torch.cuda._sleep(10**9)
        busy[:] = [torch.cuda.current_stream().record_event()]

    def look(*_):
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
        is_ahead.append(bool(busy) and not busy.pop().query())

    trainer.optimizers.register_step_pre_hook(delay)
    trainer.model_parts[0].register_forward_pre_hook(look)
    return losses(trainer), is_ahead[4::2]  # the first step logs, and so waits


def both_ways():
    ours = with_a_busy_gpu()
    with mock.patch.object(extension, "load_batches_on_a_side_stream"):
        return ours, with_a_busy_gpu()


@pytest.mark.gpu
def test_the_host_keeps_its_lead():
    [((ours, is_ahead), (stock, was_ahead))] = run_nccl_world(1, both_ways)
    assert ours == stock
    assert (is_ahead, was_ahead) == ([True, True], [False, False])
