"""What a host chooses for a layer."""

from typing import NamedTuple

from torch import nn

from ..formats import Activation
from ..weights.projection import Policy


class Options(NamedTuple):
    activation: Activation = Activation()
    score_before_experts: bool = False
    backend: str = "auto"
    dispatch: str = "mxfp8"  # what tokens and output gradients travel in, or "bf16"
    exchange: str = "all_to_all"  # or "peer_memory"
    most_tokens: int | None = None  # in a call on any rank; unknown, peer memory has the hosts ask
    num_rows: int | None = None  # on one rank: the ids that are not -1, if any may be
    policy: Policy = Policy()

    def of(self, module: nn.Module) -> "Options":
        """For the weights of `module`."""
        return Options(*self[:-1], self.policy.of(module))
