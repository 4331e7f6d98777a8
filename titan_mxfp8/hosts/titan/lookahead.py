"""Lets the host start a step while the GPU finishes the one before.

TorchTitan begins a step by copying its batch to the GPU and counting its tokens, and each waits for
the current stream. The host would lose the lead that it gained in the backward pass just before the
forward pass, where it is slower than the GPU. So that part gets a stream of its own.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torchtitan.train import Trainer


def load_batches_on_a_side_stream(trainer: Trainer) -> None:
    side, train_step = torch.cuda.Stream(trainer.device), trainer.train_step
    forward_backward_step = trainer.forward_backward_step
    main, batches_left = torch.cuda.current_stream(), 0

    def step(batches: Any) -> None:
        nonlocal main, batches_left
        main, batches_left = torch.cuda.current_stream(), trainer.gradient_accumulation_steps
        try:
            with torch.cuda.stream(side):
                train_step(batches)
        finally:
            batches_left = 0

    def compute(**batch: Any) -> Tensor:
        """After the last batch, the rest of the step stays on the main stream."""
        nonlocal batches_left
        if not batches_left:  # called outside a step
            return forward_backward_step(**batch)
        torch.cuda.set_stream(main)
        main.wait_stream(side)
        for leaf in tree_leaves(batch):
            if isinstance(leaf, Tensor) and leaf.is_cuda:
                leaf.record_stream(main)
        loss = forward_backward_step(**batch)
        if batches_left := batches_left - 1:
            torch.cuda.set_stream(side)
        return loss

    trainer.train_step, trainer.forward_backward_step = step, compute
