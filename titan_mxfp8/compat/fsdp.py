"""The private side of FSDP: what it knows of its parameters, and the patches to its groups."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from . import has_gradient_hooks, hidden_from_modes

Hook = Callable[[], None]


def manages(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


class ShardedParameter(NamedTuple):
    """What FSDP knows of one parameter."""

    state: Any

    @property
    def module(self) -> nn.Module:
        return self.state._module_info.module

    @property
    def name(self) -> str:
        return self.state._module_info.param_name

    @property
    def shape(self) -> torch.Size:
        """Unsharded. Under expert or tensor parallelism, it is this rank's."""
        return self.state._orig_size

    @property
    def dim(self) -> int:
        """The axis that FSDP cuts."""
        return self.state.fsdp_placement.dim

    @property
    def group(self) -> ProcessGroup:
        return self.state.mesh_info.shard_process_group

    @property
    def device(self) -> torch.device:
        return self.state.device

    @property
    def sharded(self) -> Any:
        """The DTensor that the optimizer has."""
        return self.state.sharded_param

    @property
    def reshards_to_fewer_ranks(self) -> bool:
        return self.state.post_forward_mesh_info not in (None, self.state.mesh_info)

    def local(self) -> Tensor:
        """The live shard, without padding."""
        return self.sharded._local_tensor

    def attach(self, hooks: Any) -> None:
        """Gives FSDP an object with its all-gather hooks."""
        _serve_attached_hooks()
        self.state.mxfp8_hooks = hooks

    def has_plain_gradient(self) -> bool:
        """Whether it is reduced in fp32, stays on the device, and has no term that FSDP holds."""
        p, policy, dtype = self.state, self.state.mp_policy, self.sharded.dtype
        # With none given, torch 2.11 reduces in the unsharded dtype, and 2.16 in the sharded one.
        reduced_in = {policy.reduce_dtype or own for own in (policy.param_dtype or dtype, dtype)}
        return (
            reduced_in == {torch.float32}
            and dtype in (torch.float32, torch.bfloat16)
            and getattr(p, "sharded_grad_dtype", dtype) == dtype
            and not p.offload_to_cpu
            and not has_gradient_hooks(p._unsharded_param)
            and p._unsharded_param.grad is None
            and getattr(p, "unsharded_accumulated_grad", None) is None
        )

    def accumulate(self, grad: Tensor) -> None:
        """Takes the shard of a reduced gradient, as FSDP's own reduction ends."""
        grad = grad.to(self.sharded.dtype)
        if self.sharded.grad is None:
            self.sharded.grad = self.state.to_sharded_dtensor(grad)
        else:
            self.sharded.grad._local_tensor.add_(grad)
        for hook in (self.sharded._post_accumulate_grad_hooks or {}).values():
            hook(self.sharded)


class Group:
    """The parameters that FSDP gathers together, and whose gradients it reduces together."""

    def __init__(self, state: Any) -> None:
        self._state, self.modules = state, state.modules
        self.streams = state.device_handle  # such as `torch.cuda`

    def parameters(self) -> Iterator[ShardedParameter]:
        for p in self._state.fsdp_params:
            if p.mesh_info.shard_mesh_dim is not None:  # or it is replicated
                yield ShardedParameter(p)

    def find(self, unsharded: Tensor) -> ShardedParameter | None:
        for p in self._state.fsdp_params:
            if getattr(p, "_unsharded_param", None) is unsharded:
                return ShardedParameter(p)
        return None

    @property
    def reducing_ranks(self) -> ProcessGroup:
        return self._state._reduce_scatter_process_group

    @property
    def reducing_stream(self) -> torch.Stream:
        """All the groups of a model share it."""
        return self._state.comm_ctx.reduce_scatter_stream

    @property
    def averages(self) -> bool:
        return self._state.gradient_divide_factor is None

    def reduces_plainly(self) -> bool:
        """Whether it is in a backward pass that ends in a stock reduce-scatter, a sum or a mean."""
        from torch.distributed.fsdp._fully_shard import _fsdp_collectives as stock

        group, copy_in = self._state, getattr(stock, "_default_reduce_scatter_input_fn", None)
        return (
            group._training_state.name == "PRE_BACKWARD"
            and group.reduce_grads
            and type(group.mesh_info).__name__ == "FSDPMeshInfo"  # with no replicas
            and group.gradient_divide_factor in (None, 1)
            and group._all_reduce_hook is None
            and type(group._reduce_scatter_comm) is stock.DefaultReduceScatter
            # torch 2.11 has none of these.
            and getattr(group, "_prepare_reduce_scatter_inputs", copy_in) is copy_in
            and not getattr(group, "reduce_scatter_unused_params", False)
            and not getattr(group.mesh_info, "is_spmd_mesh", False)
        )

    def wait_for_own_reduction(self) -> None:
        """The current stream may then touch the sharded gradients."""
        self._state._wait_for_post_backward()

    def free_last_input(self) -> None:
        """Of FSDP's last reduce-scatter. torch 2.11 would keep it until FSDP's next one."""
        shared = self._state.comm_ctx
        if last := getattr(shared, "reduce_scatter_state", None):
            self.streams.current_stream().wait_event(last.event)
            shared.reduce_scatter_state = None

    def before_reduction(self, hook: Hook) -> None:
        self._wrap("post_backward", before=hook)

    def after_reduction(self, hook: Hook) -> None:
        self._wrap("post_backward", after=hook)

    def on_finish(self, hook: Hook) -> None:
        """When FSDP waits for its reductions, which is before the last `backward()` returns."""
        self._wrap("finalize_backward", before=hook)

    def on_reset(self, hook: Hook) -> None:
        """When the user drops a pass that failed. torch 2.11 cannot go on after one."""
        if hasattr(self._state, "_reset_iter_state"):
            self._wrap("_reset_iter_state", before=hook)

    def _wrap(self, name: str, before: Hook = lambda: None, after: Hook = lambda: None) -> None:
        """Patch: of this group alone."""
        method = getattr(self._state, name)

        def wrapped(*arguments: Any) -> None:
            before()
            method(*arguments)
            after()

        setattr(self._state, name, wrapped)


@cache
def on_groups(callback: Callable[[Group], None]) -> None:
    """Patch: `callback` sees each FSDP group once, before its first all-gather."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    lazy_init = FSDPParamGroup.lazy_init

    def announce(group: Any) -> None:
        if callback not in (told := vars(group).setdefault("mxfp8_told", set())):
            told.add(callback)
            callback(Group(group))
        lazy_init(group)

    FSDPParamGroup.lazy_init = announce  # type: ignore[assignment, method-assign]


@cache
def _serve_attached_hooks() -> None:
    """Patch: FSDP looks for all-gather hooks on the shard.

    That usually makes the parameter a tensor subclass, and with it all that the optimizer and the
    checkpoints touch. Here FSDP alone sees them.
    """
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    shard = vars(FSDPParam)["_sharded_local_tensor"].fget
    FSDPParam._sharded_local_tensor = property(  # type: ignore[assignment, method-assign]
        lambda p: getattr(p, "mxfp8_hooks", None) or shard(p)
    )


@cache
def unpack_stacks_in_one_pass() -> None:
    """Patch: FSDP copies a weight that is sharded by rows twice on its way out of an all-gather.

    This serves a group of nothing but stacks of matrices with attached hooks, which give bytes.
    """
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param_group

    copy_out = _fsdp_param_group.foreach_all_gather_copy_out
    stock_copy = getattr(_fsdp_collectives, "_default_all_gather_output_fn", None)

    def wrapped(result: Any, parameters: list[Any], group: Any, **options: Any) -> None:
        ranks, gathered = group.size(), result.all_gather_output
        is_stock = options.get("all_gather_output_fn", stock_copy) is stock_copy
        if not is_stock or not all(_is_stack_cut_by_rows(p, ranks) for p in parameters):
            return copy_out(result, parameters, group, **options)
        # Not `torch.accelerator`, whose streams in torch 2.11 do not wait for a `torch.cuda.Event`.
        if (event := result.all_gather_event) is not None:
            torch.get_device_module(gathered.device).current_stream().wait_event(event)
        if result.all_gather_work is not None:
            result.all_gather_work.wait()
        with hidden_from_modes():
            pieces = gathered.view(ranks, -1).split(result.all_gather_input_split_sizes, 1)
            for p, piece in zip(parameters, pieces, strict=True):
                p.init_all_gather_outputs([piece.shape[1]], [piece.dtype], ranks, piece.device)
                p.alloc_all_gather_outputs()
                words = piece.view(torch.int64).view(ranks, p._orig_size[0], -1).transpose(0, 1)
                # To autograd, a weight that is gathered again is unchanged.
                p.all_gather_outputs[0].data.view(torch.int64).view_as(words).copy_(words)

    _fsdp_param_group.foreach_all_gather_copy_out = wrapped  # type: ignore[assignment]


def _is_stack_cut_by_rows(p: Any, ranks: int) -> bool:
    shape, dim = p._orig_size, p.fsdp_placement.dim
    return hasattr(p, "mxfp8_hooks") and (len(shape), dim) == (3, 1) and shape[1] % ranks == 0
