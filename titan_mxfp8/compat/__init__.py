"""Every private API of torch that the library rests on, and the patches that it makes.

fsdp.py has those of FSDP, and hosts/titan/patches.py has the plugin's patches.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, DispatchKeySet
from torch._C._distributed_c10d import ReduceScatterOptions
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.graph import get_gradient_edge
from torch.distributed import ProcessGroup
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

T = TypeVar("T")

# Dispatch

TRANSPARENT_WRAPPERS = (AsyncCollectiveTensor, FakeTensor, FunctionalTensor)
assert_on_device = torch._assert_async
may_autocast = torch._C._is_any_autocast_enabled  # to name a device costs as much as a launch
# Modes, transforms and tracers each add a dispatch key to these two.
_ORDINARY = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView).raw_repr()


def is_watched() -> bool:
    """Whether a mode, a compiler or a profiler would miss an op that skips the dispatcher."""
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    return bool(
        keys & ~_ORDINARY or get_eval_frame_callback() or torch.autograd._profiler_enabled()
    )


def hidden_from_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


def current_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


# Replays

storage_id = torch._C._storage_address  # type: ignore[attr-defined]
empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def plain_stream() -> tuple[int, int] | None:
    """The current device and stream, unless a graph is being captured or a mode is on."""
    if torch._C._len_torch_dispatch_stack() or torch._C._cuda_isCurrentStreamCapturing():
        return None
    index = torch._C._cuda_getDevice()
    return index, torch._C._cuda_getCurrentRawStream(index)


class _Listening(TorchDispatchMode):
    listener: Callable[..., None]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        self.listener(op, args, kwargs or {}, result)
        return result


@contextmanager
def after_each_op(listener: Callable[..., None]) -> Iterator[None]:
    """Not `with mode`, which also sets flags that all threads share."""
    mode = _Listening()
    mode.listener = listener
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


# Collectives


def start_all_to_all(
    rows: Tensor, receives: list[int], sends: list[int], group: ProcessGroup
) -> Callable[[], Tensor]:
    """The functional op, whose result TorchTitan's op-level checkpointing keeps."""
    ops = torch.ops._c10d_functional
    received = ops.all_to_all_single.default(rows, receives, sends, group.group_name)
    return lambda: ops.wait_tensor.default(received)


def pause_stream(cycles: int) -> None:
    """With one thread of one SM."""
    torch.cuda._sleep(cycles)


def reduce_scatter_together(outs: list[Tensor], wholes: list[Tensor], group: Any) -> None:
    """One collective on the current stream, which sums each of `wholes` and cuts it by rows."""
    options = ReduceScatterOptions()
    options.asyncOp = False
    renamed = getattr(group, "reduce_scatter_single_coalesced", None)
    if work := (renamed or group.reduce_scatter_tensor_coalesced)(outs, wholes, options):
        work.wait()


def timeout_of(group: ProcessGroup, device: torch.device) -> Callable[[], timedelta]:
    """A trainer may shorten it after its first step."""
    options = group._get_backend(device).options
    return lambda: options._timeout


def symmetric_bytes(size: int, device: torch.device) -> Tensor:
    """Not from `symmetric_memory.empty`, whose pool would never free them."""
    allocate = torch._C._distributed_c10d._SymmetricMemory.empty_strided_p2p
    return allocate([size], [1], torch.uint8, device)


def rendezvous(own: Tensor, group: ProcessGroup) -> Any:
    """A collective. The result has each rank's buffer, and a barrier."""
    return torch._C._distributed_c10d._SymmetricMemory.rendezvous(own, group.group_name)


def arrived(x: Any) -> Any:
    """What a kernel may read. A functional collective returns a wrapper with no memory."""
    return x.trigger_wait() if isinstance(x, AsyncCollectiveTensor) else x


def shard_of(x: Any) -> Any:
    """A DTensor's shard, with no autograd node. `to_local` costs as much as four launches."""
    return x._local_tensor if isinstance(x, DTensor) else x


def sharded_like(x: Any) -> Callable[[Tensor], Tensor] | None:
    """For a DTensor, what makes its gradient from that of its shard."""
    if not isinstance(x, DTensor):
        return None
    spec, dtype = x._spec, x.dtype
    return lambda grad: DTensor(grad.to(dtype), spec, requires_grad=False)  # type: ignore[arg-type, call-arg]


# Modules and parameters


def hooks_of(module: nn.Module) -> tuple[list[Callable], list[Callable], list[Callable]]:
    """Those before its forward pass, those after it, and those of its backward pass."""
    backward = [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]
    return [*module._forward_pre_hooks.values()], [*module._forward_hooks.values()], backward


def uncompiled(module: Any) -> Any:
    """The module inside `torch.compile`'s wrapper, unless the wrapper has hooks of its own."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None or any(hooks_of(module)) else inner


def version_of(x: Tensor) -> int | None:
    """It rises with each change in place."""
    return None if x.is_inference() else x._version


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


# Autograd


# False under `autograd.grad`, and under `backward(inputs=...)`.
fills_every_grad = torch.autograd._is_checkpoint_valid


def apply(function: Any, *arguments: Any) -> Any:
    """`function.apply`, less the Python that only torch.func needs."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return function.apply(*arguments)
    return super(torch.autograd.Function, function).apply(*arguments)


def _pack_hook() -> Any:
    return (torch._C._autograd._top_saved_tensors_default_hooks(True) or [None])[0]


def may_be_recomputed() -> bool:
    """Whether a checkpoint, or any other hook, takes the tensors that are saved now."""
    return not torch.compiler.is_compiling() and _pack_hook() is not None


def remembered(make: Callable[[], T]) -> tuple[T, bool]:
    """`make()` and False, or in a checkpoint's recomputation the forward pass's result and True."""
    pack = inspect.unwrap(_pack_hook())  # torch 2.16 hides the recomputation's from the compiler
    if getattr(pack, "__module__", None) == "torch.utils.checkpoint":
        cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
        if "frame" in cells:
            results = vars(cells["frame"].cell_contents).setdefault("mxfp8_results", [])
            results.append(make())
            return results[-1], False
        if "target_frame_ref" in cells:  # each recomputation has a hook of its own
            frame = cells["target_frame_ref"].cell_contents()
            replay = vars(pack).setdefault("replay", iter(getattr(frame, "mxfp8_results", ())))
            if (result := next(replay, None)) is not None:
                return result, True
    return make(), False


@cache
def wrap_input_passes(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Patch: a pipeline stage runs the first half of a split backward pass inside `context`."""
    from torch.distributed.pipelining import stage

    input_pass = stage.stage_backward_input

    def wrapped(outputs: Any, output_grads: Any, *args: Any, **kwargs: Any) -> Any:
        # In torch 2.11, the weight pass meets Python's nodes after their graph has freed them.
        # 2.16 keeps them itself, so `alive` can go once no older release is supported.
        alive: list[Any] = []
        if output_grads is not None:  # a loss would keep its logits
            alive = [get_gradient_edge(x) for x in outputs if getattr(x, "requires_grad", False)]
        with context():
            grads, groups = input_pass(outputs, output_grads, *args, **kwargs)
        alive += [node for group in groups for node in group["intermediates"]]
        for group in groups:
            group["alive"] = alive
        return grads, groups

    stage.stage_backward_input = wrapped  # type: ignore[assignment]


@cache
def keep_gradients_in_flight() -> None:
    """Patch: from torch 2.12, a compiled region gives a zero gradient to an input in flight.

    Under tensor parallelism the embedding's output is one, so the embedding would not train.
    """
    from torch._functorch import aot_autograd

    process_inputs = aot_autograd.process_inputs

    @wraps(process_inputs)
    def wrapped(inputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        in_flight = [isinstance(x, AsyncCollectiveTensor) and x.requires_grad for x in inputs]
        result = process_inputs(inputs, *args, **kwargs)
        for fake, needs_grad in zip(result[0], in_flight, strict=True):
            if needs_grad:
                fake.requires_grad_()
        return result

    if torch.__version__ >= "2.12":
        aot_autograd.process_inputs = wrapped  # type: ignore[assignment]
