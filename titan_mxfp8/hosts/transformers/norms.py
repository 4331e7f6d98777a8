"""RMSNorm in one kernel. Transformers' takes eight, over copies in fp32."""

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm


class FusedRMSNorm(LlamaRMSNorm):
    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        if weight.dtype != hidden_states.dtype:  # the kernel takes one type
            return super().forward(hidden_states)
        out = F.rms_norm(hidden_states, weight.shape, weight, self.variance_epsilon)
        return out.to(weight.dtype)  # autocast may have widened it


def _program(module: type) -> object:
    code = getattr(getattr(module, "forward", None), "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def fusable(model: nn.Module) -> list[nn.Module]:
    """Each family has a class of its own. Most copy Llama's, and others compute something else."""
    llama = _program(LlamaRMSNorm)
    return [m for m in model.modules() if _program(type(m)) == llama and "forward" not in vars(m)]


def fuse(norms: list[nn.Module]) -> None:
    for norm in norms:
        norm.__class__ = FusedRMSNorm
