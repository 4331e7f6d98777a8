"""Many cases in one world, on gloo or on NCCL, and a count of what crosses the collectives."""

import os
import pickle
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.worlds import run_world


def run_cases(ranks, device, cases):
    """Each case is a function and its arguments. Every rank calls `function(device, *args)`."""
    run = run_world if device.type == "cpu" else run_nccl_world
    run(ranks, _run_cases, device.type, cases)


def _run_cases(device, cases):
    for function, *args in cases:
        torch.manual_seed(0)
        try:
            function(device, *args)
        except Exception as failure:
            failure.add_note(f"in {function.__name__}{tuple(args)} on rank {dist.get_rank()}")
            raise


def run_nccl_world(ranks, function, *args):
    """`run_world` with NCCL, all ranks on one GPU."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_nccl_rank, (ranks, folder, function, args), ranks)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


def _nccl_rank(rank, ranks, folder, function, args):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    # NCCL lets ranks share a GPU only if it takes each for a machine of its own.
    os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1")
    os.chdir(folder)
    torch.cuda.set_device(0)
    dist.init_process_group(
        "nccl", f"file://{folder}/store", timedelta(seconds=120), world_size=ranks, rank=rank
    )
    Path(folder, str(rank)).write_bytes(pickle.dumps(function(*args)))
    dist.barrier(device_ids=[0])
    dist.destroy_process_group()


class Traffic(TorchDispatchMode):
    """Records every op, the bytes that each all-to-all sends, and those each all-gather returns."""

    def __init__(self):
        super().__init__()
        self.ops, self.all_to_all, self.all_gather = [], [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # we see the ops that it runs on its shards
        self.ops.append(name := func.overloadpacket.__name__)
        if name == "all_to_all_single":
            self.all_to_all.append(args[0].nbytes)
        elif name == "_allgather_base_":
            self.all_gather.append(args[0].nbytes)
        elif name == "alltoall_base_":
            self.all_to_all.append(args[1].nbytes)
        return func(*args, **(kwargs or {}))
