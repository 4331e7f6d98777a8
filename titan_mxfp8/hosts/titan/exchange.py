"""`mxfp8.exchange` in a TorchTitan job, which knows its largest batch and when a step ends."""

import logging

import torch.distributed as dist
from torchtitan.config import JobConfig
from torchtitan.distributed import ParallelDims

from titan_mxfp8.compat import shard_of
from titan_mxfp8.exchange import peers
from titan_mxfp8.exchange.window import NoPeerMemory, refuse_together
from titan_mxfp8.hosts.titan.moe import MXFP8GptOssExperts, MXFP8MoE
from titan_mxfp8.nn.trial import Layer, try_peer_memory

logger = logging.getLogger(__name__)
# Only the second step shows how much memory the job needs, with the optimizer's state. Both
# exchanges give the same bits, so the change leaves no trace.
STEPS_BEFORE_THE_TRIAL = 2


def _most_tokens(job: JobConfig, dims: ParallelDims) -> int:
    """That a rank gives its experts in one call."""
    batches = [job.training, *[job.validation] * job.validation.enable]
    tokens = max(batch.local_batch_size * batch.seq_len for batch in batches)
    return -(-tokens // (dims.cp * dims.tp // dims.etp))


class ExchangeChoice:
    def __init__(self, moes: list[MXFP8MoE], job: JobConfig, dims: ParallelDims) -> None:
        self.moes, self.job, self.dims, self.steps = moes, job, dims, 0
        self._set(most_tokens=_most_tokens(job, dims))

    def _set(self, **options: object) -> None:
        for moe in self.moes:
            moe.experts.options = moe.experts.options._replace(**options)

    def end_step(self) -> None:
        self.steps += 1
        if self.steps != STEPS_BEFORE_THE_TRIAL or self.job.mxfp8.exchange != "auto":
            return
        try:
            times = self._try()
        except NoPeerMemory as refusal:
            logger.info(f"MXFP8 exchanges tokens by all-to-all: {refusal.reason}")
        else:
            self._set(exchange="peer_memory")
            logger.info(f"MXFP8 exchanges tokens through peer memory: {times}")

    def _try(self) -> str:
        if self.dims.pp_enabled:
            raise NoPeerMemory("with peer memory, each microbatch in a pipeline holds padded rows")
        if self.job.mxfp8.keep_gemms:
            raise NoPeerMemory("mxfp8.keep_gemms cannot keep peer memory's padded rows")
        experts, checkpointing = self.moes[0].experts, self.job.activation_checkpoint
        down, group = getattr(experts, experts.matrices[-1]), experts.ep_mesh.get_group()
        (E, D, H), is_biased = down.shape, isinstance(experts, MXFP8GptOssExperts)
        recomputes_all = checkpointing.mode == "full" or (
            checkpointing.mode == "selective" and checkpointing.selective_ac_option in ("op", "1")
        )
        sizes = self.moes[0].router.top_k, E // group.size(), D, H // self.dims.etp
        layer, reason = Layer(*sizes, is_biased, len(self.moes) * (not recomputes_all)), None
        try:
            times = try_peer_memory(layer, experts.options, group, shard_of(down).device)
        except NoPeerMemory as refusal:
            reason = refusal.reason
        try:
            refuse_together(reason, dist.group.WORLD)  # type: ignore[arg-type]
        except NoPeerMemory:
            peers.close(group)
            raise
        return times
