"""`training.cuda_graph`: a microbatch's forward and backward pass, FSDP included, as one launch.

A step's first microbatch makes the gradients and the later ones add to them, so there are two
graphs. They share one pool of memory, which nothing else can use while they live.
"""

import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from torchtitan.models.moe.moe import MoE
from torchtitan.tools.logging import logger
from torchtitan.train import Trainer

from titan_mxfp8.backends import backend_name
from titan_mxfp8.errors import UsageError
from titan_mxfp8.hosts.titan.moe import Experts, MXFP8MoE, parallel_experts
from titan_mxfp8.hosts.titan.stock_mx import MXFP8_CONVERTERS
from titan_mxfp8.nn.linear import MXFP8Linear


def use_graphs(trainer: Trainer) -> None:
    if reason := _why_not(trainer):
        logger.warning(f"training.cuda_graph has no effect: {reason}.")
        trainer.job_config.training.cuda_graph = False  # so that the exchange plans for none
    else:
        trainer.graphs = Graphs(trainer)


def _why_not(trainer: Trainer) -> str | None:
    job, dims = trainer.job_config, trainer.parallel_dims
    modules = [module for part in trainer.model_parts for module in part.modules()]
    is_converted = any(isinstance(module, Experts | MXFP8Linear) for module in modules)
    has_stock = any(isinstance(m, MoE) and not isinstance(m, MXFP8MoE) for m in modules)
    options = [module.options for module in modules if isinstance(module, Experts)]
    reasons = {
        "there is no GPU": trainer.device.type != "cuda",
        "a pipeline's schedule runs on the host": dims.pp_enabled,
        "it does not serve context parallelism": dims.cp_enabled,
        "it does not serve DDP": dims.dp_replicate_enabled and not dims.fsdp_enabled,
        "CPU offload runs on the host": job.training.enable_cpu_offload,
        "fault tolerance runs on the host": job.fault_tolerance.enable,
        "another converter may replace tensors between steps": (
            not {*job.model.converters} <= {*MXFP8_CONVERTERS}
        ),
        "varlen attention waits for its lengths": (
            getattr(trainer.model_args, "attn_type", None) == "varlen"
        ),
        "it needs the Hopper backend": (
            is_converted and backend_name(trainer.device, job.mxfp8.backend) != "hopper"
        ),
        "the all-to-all waits for its counts": (
            dims.ep_enabled and (has_stock or (options and job.mxfp8.exchange == "all_to_all"))
        ),
        "the size of this loader's batches is not known": (
            dims.ep_enabled and any(own.most_tokens is None for own in options)
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    loss: Tensor


class Graphs:
    """Takes the place of a trainer's `forward_backward_step`."""

    def __init__(self, trainer: Trainer) -> None:
        [model] = trainer.model_parts
        self.eager, self.device = trainer.forward_backward_step, trainer.device
        self.parameters = list(model.parameters())
        self.experts = parallel_experts(model)
        self.graphs: dict[bool, _Graph] = {}  # by whether it is for a step's first microbatch
        self.grads: list[Tensor | None] = []  # those that the graphs write to
        self.layout: object = None  # of the batch
        self.steps = 0  # that have begun since anything changed
        self.is_running = False

        trainer.forward_backward_step = self
        # Validation needs the memory. It also leaves weights gathered, which a graph would not see.
        model.register_forward_pre_hook(lambda *_: None if self.is_running else self.release())
        # So does a last save that converts the weights. And NCCL waits for its graphs to end.
        save, close = trainer.checkpointer.save, trainer.close

        def save_with_room(curr_step: int, last_step: bool = False) -> None:
            if last_step:
                self.release()
            save(curr_step, last_step)

        def close_without_graphs() -> None:
            self.release()
            close()

        trainer.checkpointer.save, trainer.close = save_with_room, close_without_graphs

    def release(self) -> None:
        """The next step runs eagerly, and the one after it is captured."""
        self.steps = 0
        if self.graphs:
            torch.cuda.synchronize()
            self.graphs, self.grads = {}, []
            torch.cuda.empty_cache()

    def __call__(self, *, global_valid_tokens: float | Tensor, **batch: Any) -> Tensor:
        if not isinstance(count := global_valid_tokens, Tensor):  # or a graph would keep it
            count = torch.full((), count, dtype=torch.float32, device=self.device)
        inputs, spec = tree_flatten({**batch, "global_valid_tokens": count})
        layout = spec, [(x.shape, x.dtype) if isinstance(x, Tensor) else x for x in inputs]
        is_first = all(parameter.grad is None for parameter in self.parameters)
        if layout != self.layout:
            self.release()
        self.layout, self.steps = layout, self.steps + is_first
        if self._needs_the_host(is_first):
            self.release()

        def run(inputs: list[Any]) -> Tensor:
            self.is_running = True
            try:  # a loss that kept its autograd nodes would tie them to this stream
                return self.eager(**tree_unflatten(inputs, spec)).detach()
            finally:
                self.is_running = False

        if self.steps < 2:  # one whole step compiles, and makes all that is made once
            return run(inputs)
        if is_first not in self.graphs:
            self.graphs[is_first] = self._capture(run, tree_map_only(Tensor, Tensor.clone, inputs))
            self.grads = [parameter.grad for parameter in self.parameters]
        graph, own_inputs, loss = self.graphs[is_first]
        for own, given in zip(own_inputs, inputs, strict=True):
            if isinstance(own, Tensor):
                own.copy_(given)
        graph.replay()
        for parameter, grad in zip(self.parameters, self.grads, strict=True):
            if parameter.grad is None:
                parameter.grad = grad
        return loss.clone()

    def _needs_the_host(self, is_first: bool) -> bool:
        """For the all-to-all's counts, or to add to gradients that are not the graphs' own."""
        pairs = zip(self.parameters, self.grads, strict=False)
        has_other_grads = not is_first and any(p.grad is not grad for p, grad in pairs)
        return has_other_grads or any(m.options.exchange != "peer_memory" for m in self.experts)

    def _capture(self, run: Callable[[list[Any]], Tensor], inputs: list[Any]) -> _Graph:
        graph = torch.cuda.CUDAGraph()
        pool = self.graphs[True].graph.pool() if self.graphs else None
        gc.collect()  # TorchTitan turns the collector off, so old autograd nodes may be left
        try:  # other threads may go on with the GPU: a loader's, or those of an async checkpoint
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                loss = run(inputs)
        except RuntimeError as error:
            cause = error.__context__ or error  # the capture's end fails too, and says less
            if isinstance(cause, torch.OutOfMemoryError):
                raise cause from None
            raise UsageError(
                "training.cuda_graph is on, but the model's step cannot be captured. It must not "
                f"wait for the GPU, as `.item()` does. Turn the option off.\n{cause}"
            ) from error
        logger.info("Captured the forward and backward pass as a CUDA graph")
        return _Graph(graph, inputs, loss)
