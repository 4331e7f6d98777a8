"""PEFT's LoRA on a frozen bf16 linear, as one autograd node. It multiplies as autocast would.

PEFT copies the input and the output to fp32, and its launches outlast the experts'.
M rows, C inputs, N outputs, r the rank of the adapter.
"""

from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn

from ...compat import apply, hooks_of
from ...layer.backward import refuse_second_order


class _Adapted(torch.autograd.Function):
    """`dropped` is the adapter's input, if that is not `x`."""

    @staticmethod
    def forward(
        ctx: Any, given: Any, x: Tensor, dropped: Tensor | None, *factors: Tensor
    ) -> Tensor:
        w_NC, bias_N, scale = given
        a_rC, b_Nr = factors[0].bfloat16(), factors[1].bfloat16()
        own_MC = (x if dropped is None else dropped).reshape(-1, x.shape[-1])
        inner_Mr, out = F.linear(own_MC, a_rC), F.linear(x, w_NC).contiguous()
        out.view(-1, out.shape[-1]).addmm_(inner_Mr, b_Nr.T, alpha=scale)
        ctx.save_for_backward(own_MC, inner_Mr)
        ctx.rest = w_NC, a_rC, b_Nr, scale, x.shape, dropped is not None
        return out if bias_N is None else out.add_(bias_N)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        (own_MC, inner_Mr), (w_NC, a_rC, b_Nr, scale, shape, drops) = ctx.saved_tensors, ctx.rest
        grad_MN = grad.reshape(-1, grad.shape[-1])
        inner_grad_Mr, x_grad, dropped_grad = grad_MN @ b_Nr, None, None
        if ctx.needs_input_grad[1] and drops:
            x_grad, dropped_grad = grad @ w_NC, (scale * inner_grad_Mr @ a_rC).view(shape)
        elif ctx.needs_input_grad[1]:
            x_grad = (grad_MN @ w_NC).addmm_(inner_grad_Mr, a_rC, alpha=scale).view(shape)
        # With beta = 0 the first argument gives only a shape, and the scale costs no launch.
        a_grad = torch.addmm(a_rC, inner_grad_Mr.T, own_MC, beta=0, alpha=scale)
        b_grad = torch.addmm(b_Nr, grad_MN.T, inner_Mr, beta=0, alpha=scale)
        return None, x_grad, dropped_grad, a_grad, b_grad


def _is_plain(linear: Any) -> bool:
    """Whether its parameters say all that a call would do. Sharding and offloading add hooks."""
    is_linear = type(linear) is nn.Linear and "forward" not in linear.__dict__
    return is_linear and not any(hooks_of(linear))


def _is_frozen_bf16(x: Tensor, weight: Any, bias: Any) -> bool:
    device = x.device.type
    if torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != torch.bfloat16:
        return False
    if weight.requires_grad or (bias is not None and bias.requires_grad):
        return False
    is_plain = type(x) is Tensor and type(weight) is nn.Parameter
    return is_plain and x.dtype == weight.dtype == torch.bfloat16


class FusedLinear(lora.Linear):
    """PEFT's own forward pass serves every case but one plain adapter."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_special = args or kwargs or self.disable_adapters or self.merged or self.lora_variant
        if is_special or torch.compiler.is_compiling():
            return super().forward(x, *args, **kwargs)
        names, firsts = self.active_adapters, self.lora_A
        if len(names) != 1 or (name := names[0]) not in firsts or self.lora_bias[name]:
            return super().forward(x)
        base, a, b = linears = self.base_layer, firsts[name], self.lora_B[name]
        if not all(map(_is_plain, linears)) or not _is_frozen_bf16(x, w := base.weight, base.bias):
            return super().forward(x)
        dropped = self.lora_dropout[name](x)
        inputs = x, None if dropped is x else dropped, a.weight, b.weight
        return apply(_Adapted, (w, base.bias, self.scaling[name]), *inputs)


def fuse(module: nn.Module) -> None:
    if type(module) is lora.Linear:
        module.__class__ = FusedLinear
