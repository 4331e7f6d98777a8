"""`mxfp8.exchange` in a TorchTitan job, which knows its largest batch and when a step ends."""

import logging
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchtitan.config import JobConfig
from torchtitan.distributed import ParallelDims
from torchtitan.protocols.train_spec import get_train_spec

from titan_mxfp8.compat import shard_of
from titan_mxfp8.exchange import peers
from titan_mxfp8.exchange.window import NoPeerMemory, first_reason
from titan_mxfp8.hosts.titan import data
from titan_mxfp8.hosts.titan.moe import MXFP8GptOssExperts, MXFP8MoE
from titan_mxfp8.hosts.titan.stopwatch import Stopwatch
from titan_mxfp8.nn.trial import Layer, check_peer_memory

logger = logging.getLogger(__name__)
LAPS = 2  # steps with each exchange, of which the faster counts


def _most_tokens(job: JobConfig, dims: ParallelDims) -> int | None:
    """That a rank gives its experts in one call. Another loader may not keep to the config."""
    if get_train_spec(job.model.name).build_dataloader_fn is not data.build_dataloader:
        return None
    batches = [job.training, *[job.validation] * job.validation.enable]
    tokens = max(batch.local_batch_size * batch.seq_len for batch in batches)
    parts = dims.cp * dims.tp // dims.etp
    if dims.pp_enabled:
        parts *= job.training.local_batch_size // job.parallelism.pipeline_parallel_microbatch_size
    return -(-tokens // parts)


def _why_no_trial(job: JobConfig, dims: ParallelDims) -> str | None:
    reasons = {
        "each microbatch of a pipeline would hold peer memory's padded rows": dims.pp_enabled,
        "mxfp8.keep_gemms cannot keep peer memory's padded rows": job.mxfp8.keep_gemms,
        "the size of this loader's batches is not known": _most_tokens(job, dims) is None,
        "under fault tolerance the steps cannot be timed": job.fault_tolerance.enable,
        "the peers are not real": dist.get_backend() == "fake",
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def wants_graphs(job: JobConfig) -> bool:
    return getattr(job.training, "cuda_graph", False)  # the user's own config module may lack it


def _peer_laps(job: JobConfig) -> int:
    """A graph is replayed only after an eager step and a captured one."""
    return LAPS + wants_graphs(job)


def steps_to_choose(job: JobConfig) -> int:
    """The most that "auto" takes. The first compiles."""
    return 1 + LAPS + _peer_laps(job)


class ExchangeChoice:
    """Both exchanges give the same bits, so "auto" can time each on the job's own first steps."""

    def __init__(self, model: nn.Module, job: JobConfig, dims: ParallelDims) -> None:
        self.model, self.job, self.dims = model, job, dims
        self.moes = [module for module in model.modules() if isinstance(module, MXFP8MoE)]
        self._set(most_tokens=_most_tokens(job, dims))
        self._choosing = self._choose() if job.mxfp8.exchange == "auto" else iter(())

    def end_step(self) -> None:
        next(self._choosing, None)

    def _set(self, **options: object) -> None:
        for moe in self.moes:
            moe.experts.options = moe.experts.options._replace(**options)

    def _choose(self) -> Iterator[None]:
        """Each `yield` waits for the end of the next step."""
        if reason := _why_no_trial(self.job, self.dims):
            return self._decline(reason)
        experts = self.moes[0].experts
        group, device = experts.ep_mesh.get_group(), self.moes[0].tokens_per_expert.device
        if reason := _refusal(peers.check, group, device, experts.options.backend):
            return self._decline(reason)
        theirs = yield from _step_ms(device, LAPS)
        # By now the allocator knows what a step needs, with the optimizer's state.
        layer, reserve = self._layer(group.size()), self._beside_the_graph()
        if reason := _refusal(check_peer_memory, layer, experts.options, group, device, reserve):
            peers.close(group)
            return self._decline(reason)

        self._set(exchange="peer_memory")
        ours = yield from _step_ms(device, _peer_laps(self.job))
        times = f"a step takes {ours:.0f} ms through peer memory, and {theirs:.0f} ms by all-to-all"
        if ours < theirs:
            return _say(f"through peer memory: {times}")
        self._set(exchange="all_to_all")
        peers.close(group)
        return self._decline(times)

    def _decline(self, reason: str) -> None:
        _say(f"by all-to-all{', and so with no CUDA graph' * wants_graphs(self.job)}: {reason}")

    def _layer(self, ranks: int) -> Layer:
        experts, checkpointing = self.moes[0].experts, self.job.activation_checkpoint
        E, D, H = getattr(experts, experts.matrices[-1]).shape
        recomputes_all = checkpointing.mode == "full" or (
            checkpointing.mode == "selective" and checkpointing.selective_ac_option in ("op", "1")
        )
        sizes = self.moes[0].router.top_k, E // ranks, D, H // self.dims.etp
        is_biased = isinstance(experts, MXFP8GptOssExperts)
        return Layer(*sizes, is_biased, not_recomputed=0 if recomputes_all else len(self.moes))

    def _beside_the_graph(self) -> int:
        """The bytes of the optimizer's temporaries, which cannot reuse a graph's memory."""
        if not wants_graphs(self.job) or self.job.optimizer.implementation == "fused":
            return 0
        sizes = [shard_of(p).nbytes for p in self.model.parameters() if p.requires_grad]
        return sum(sizes) if self.job.optimizer.implementation == "foreach" else 3 * max(sizes)


def _refusal(check: Callable[..., None], *arguments: Any) -> str | None:
    """The first of any group in the job. A collective."""
    try:
        check(*arguments)
    except NoPeerMemory as refusal:
        return first_reason(refusal.reason, None)
    return first_reason(None, None)


def _say(choice: str) -> None:
    logger.info(f"MXFP8 exchanges tokens {choice}")


def _step_ms(device: torch.device, laps: int) -> Generator[None, None, float]:
    """Of the next steps. All ranks get the same figure."""
    stopwatch = Stopwatch(device)
    for _ in range(laps):
        yield
        stopwatch.lap()
    fastest = torch.tensor(min(stopwatch.milliseconds()), device=device)
    dist.all_reduce(fastest, dist.ReduceOp.MAX)
    return fastest.item()
