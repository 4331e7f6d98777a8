"""TorchTitan's trainer, with random tokens and an even router."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import JobConfig
from torchtitan.models.moe import MoE
from torchtitan.protocols.train_spec import TrainSpec
from torchtitan.train import Trainer

from titan_mxfp8.hosts.titan.model_args import model_args_of
from titan_mxfp8.hosts.titan.moe import Experts


class RandomTokens(BaseDataLoader):
    """Each sequence is one document, the most work that attention can have."""

    def __init__(self, tokenizer: BaseTokenizer, job_config: JobConfig, **ranks: int) -> None:
        training = job_config.training
        self.shape, self.end = (training.local_batch_size, training.seq_len + 1), tokenizer.eos_id
        # No peer would supply the embeddings of another tensor-parallel rank's tokens.
        self.words = model_args_of(job_config).vocab_size
        self.words //= job_config.parallelism.tensor_parallel_degree

    def __iter__(self) -> Iterator[tuple[dict[str, Tensor], Tensor]]:
        generator = torch.Generator().manual_seed(0)
        while True:
            tokens = torch.randint(self.words, self.shape, generator=generator)
            tokens[tokens == self.end] = 0
            yield {"input": tokens[:, :-1].contiguous()}, tokens[:, 1:].contiguous()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise NotImplementedError("a rehearsal loads no checkpoint")


class Rehearsal(Trainer):
    def __init__(self, job_config: JobConfig) -> None:
        super().__init__(job_config)
        self.metrics_processor.should_log = lambda step: False  # a log line resets the peak
        self.noise = torch.empty(0)
        tokens = job_config.training.local_batch_size * job_config.training.seq_len
        for module in self.model_parts[0].modules():
            if isinstance(module, Experts) and module.options.most_tokens is None:
                module.options = module.options._replace(most_tokens=tokens)  # no peer to ask
        if self.parallel_dims.fsdp_enabled:
            self._route_at_random(tokens)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, TrainSpec):  # the trainer builds its data as soon as it has this
            value = replace(value, build_dataloader_fn=RandomTokens)
        super().__setattr__(name, value)

    def _route_at_random(self, tokens: int) -> None:
        """A router that is gathered from repeated shards would tie, so noise replaces it.

        TorchTitan's forced balance would not do: it sends all of a token's slots to one rank.
        """
        routers = [m.router for m in self.model_parts[0].modules() if isinstance(m, MoE)]
        if not routers:
            return
        self.noise = torch.empty(tokens + len(routers), routers[0].num_experts, device=self.device)
        for index, router in enumerate(routers):  # so that row counts differ from layer to layer
            router.gate.register_forward_hook(_logits_from(self.noise[index : index + tokens]))

    def forward_backward_step(self, **batch: Any) -> Tensor:
        self.noise.normal_()
        return super().forward_backward_step(**batch)


def _logits_from(noise: Tensor) -> Callable[..., Tensor]:
    def replace_logits(gate: nn.Module, inputs: Any, logits: Tensor) -> Tensor:
        return logits - logits.detach() + noise[: len(logits)]

    return replace_logits
