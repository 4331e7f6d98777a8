"""Rehearsals against real runs, on gloo and on NCCL."""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.parallel.harness import run_nccl_world
from tests.titan.test_converter import checkpointing, degrees
from tests.worlds import TINY, run_world, tiny_trainer
from titan_mxfp8 import compat
from titan_mxfp8.cli import main
from titan_mxfp8.errors import UsageError
from titan_mxfp8.tools.rehearse import report
from titan_mxfp8.tools.rehearse.wire import KINDS, Wire

ARMS = ("mxfp8", "bf16")
WIDE = ["--model_args.moe_args.num_experts=64", "--model_args.moe_args.top_k=6"]
WIDE += ["--training.seq_len=128", "--mxfp8.linears"]
LAYOUTS = {
    "EP, FSDP": degrees(ep=2) + checkpointing("full"),
    "EP, HSDP": degrees(dp=2, ep=2),
    "EP, TP": degrees(tp=2, ep=4),
    "ETP": degrees(tp=2, ep=2, etp=2),
}


class Sent(TorchDispatchMode):
    """What this rank sends by a ring's rule, read from the collectives' own arguments."""

    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        name = func.overloadpacket.__name__
        is_counted = ("all" in name or "reduce_scatter" in name) and name != "allgather_"  # set-up
        if "c10d" in func.namespace and is_counted:
            self.count(name, *args)
        return func(*args, **(kwargs or {}))

    def count(self, name, *args):
        boxed = [a for a in args if isinstance(a, torch.ScriptObject)]
        group = dist.ProcessGroup.unbox(boxed[0]) if boxed else _resolve_process_group(args[-1])
        others = 1 - 1 / group.size()
        if name in ("all_to_all_single", "alltoall_base_"):
            rows, sends = (args[0], args[2]) if not boxed else (args[1], args[4])
            share = 1 - sends[group.rank()] / max(sum(sends), 1) if sends else others
            self.bytes["all_to_all"] += rows.nbytes * share
        elif "gather" in name:
            self.bytes["all_gather"] += args[bool(boxed)].nbytes * (group.size() - 1)
        elif "scatter" in name:
            wholes = args[bool(boxed)] if "coalesced" in name else [args[bool(boxed)]]
            self.bytes["reduce_scatter"] += sum(whole.nbytes for whole in wholes) * others
        else:
            whole = args[0][0] if boxed else args[0]
            self.bytes.update(dict.fromkeys(KINDS[1:], whole.nbytes * others))


def real_bytes():
    compat.hidden_from_modes = nullcontext  # so that `Sent` sees the scales and the counts
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    results = {}
    for layout, arm in ((layout, arm) for layout in LAYOUTS for arm in ARMS):
        trainer = tiny_trainer(*WIDE, *LAYOUTS[layout], bf16=arm == "bf16")
        trainer.metrics_processor.should_log = lambda step: False
        with Sent() as sent:
            trainer.train_step(trainer.batch_generator(trainer.dataloader))
        results[layout, arm] = sent.bytes
    return results


def in_a_rank(arm, options, gpus=4, wire=Wire(gpus_per_node=2)):  # noqa: B008
    from titan_mxfp8.tools.rehearse.arm import Job, rehearse

    dist.destroy_process_group()
    try:
        return rehearse(Job("demo", [*TINY, *options], gpus, wire), arm), os.listdir()
    except UsageError as error:
        return error, []
    finally:
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def rehearsed(*arguments):
    [(result, files)] = run_world(1, in_a_rank, *arguments)
    assert set(files) <= {"store"}  # the test's own
    return result


@pytest.fixture(scope="module")
def real():
    return run_world(4, real_bytes)


@pytest.mark.parametrize("arm", ARMS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_bytes_are_those_of_four_real_ranks(real, layout, arm):
    sent = rehearsed(arm, WIDE + LAYOUTS[layout])["bytes"]
    for kind in KINDS:
        mean = sum(rank[layout, arm][kind] for rank in real) / 4
        print(f"{kind}: {sum(sent[kind].values()) / mean:.4f} of the real ranks' mean")
        assert sum(sent[kind].values()) == pytest.approx(mean, rel=0.05), kind
    assert (sent["all_to_all"]["network"] > 0) == ("TP" in layout)


def test_thin_shards_at_512_ranks_travel_in_about_one_byte():
    model = ["--model.name=llama3", "--mxfp8.linears", "--model_args.dim=512"]
    model += ["--model_args.multiple_of=512", "--parallelism.fsdp_reshard_after_forward=never"]
    mxfp8, bf16 = (
        sum(rehearsed("mxfp8", [*model, option], 512)["bytes"]["all_gather"].values())
        for option in ("--mxfp8.all_gather=mxfp8", "--mxfp8.all_gather=bf16")
    )
    converted = 2 * (4 * 512 * 512 + 3 * 512 * 1536)
    assert 2 - (bf16 - mxfp8) / converted * 512 / 511 == pytest.approx(1 + 1 / 1024, abs=1e-4)


@pytest.mark.parametrize("options", [degrees(dp=4), ["--model.name=llama4", *degrees(cp=2, ep=2)]])
def test_other_layouts_run(options):
    assert rehearsed("mxfp8", options)["bytes"]["reduce_scatter"]["network"] > 0


def test_it_outlasts_a_short_schedule():
    short = ["--training.steps=2", "--lr_scheduler.total_steps=2", "--lr_scheduler.decay_ratio=0"]
    assert rehearsed("mxfp8", short)["step_ms"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (degrees(dp=8), "need a multiple of 8 ranks, but the job has 4. Change --gpus"),
        (degrees(pp=2), "cannot be rehearsed. .* --gpus 2 and its --model_args.n_layers"),
        (["--model_args.n_layer=2"], 'unknown key model_args.n_layer. Did you mean "n_layers"'),
        (
            [*degrees(ep=2), "--mxfp8.exchange=peer_memory"],
            '^mxfp8.exchange is "peer_memory", but peer memory needs GPUs. Use [^.]*.$',
        ),
        (["--model.flavor=16B"], "with no GPU a rehearsal takes at most"),
    ],
)
def test_bad_jobs_stop_before_the_first_step(options, message):
    with pytest.raises(UsageError, match=message):
        raise rehearsed("mxfp8", options)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gpus 8", "needs a config first"),
        ("demo --gpus 0", "--gpus is 0"),
        ("demo --gpus 8 --network 0", "--network is 0. Give a rate above 0"),
        ("demo --gpus 8 --nvlink nan", "--nvlink is nan"),
        ("demo --gpus 8 --json absent/out.json", "cannot write absent/out.json"),
    ],
)
def test_bad_flags(words, message, capsys):
    assert main(["rehearse", *words.split()]) == 2
    assert message in capsys.readouterr().err


def command(folder, *words, **environment):
    environment |= {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    line = [sys.executable, "-m", "titan_mxfp8", "rehearse", *words, "--json=out.json"]
    job = subprocess.run(line, cwd=folder, env=os.environ | environment, capture_output=True)
    assert job.returncode == 0, job.stderr.decode()
    return json.loads((folder / "out.json").read_bytes()), job.stdout.decode()


def test_a_shipped_config_needs_no_download_and_leaves_nothing(tmp_path):
    tiny = "--model.flavor=tiny", "--training.seq_len=32", "--parallelism.expert_parallel_degree=4"
    words = "qwen3_30b_a3b", "--gpus=16", *tiny, "--compile.no-enable"
    results, text = command(tmp_path, *words, CUDA_VISIBLE_DEVICES="")
    assert os.listdir(tmp_path) == ["out.json"]
    assert all(results[arm]["step_ms"] > 0 and results[arm]["peak_gib"] > 0 for arm in ARMS)
    ours, theirs = (results[arm]["bytes"]["all_to_all"]["nvlink"] for arm in ARMS)
    assert 0 < ours < theirs
    assert "GB sent: all_to_all, nvlink" in text and "There is no GPU" in text


def out_of_memory():
    from titan_mxfp8.tools.rehearse.trainer import Rehearsal

    def fail(self, **batch):
        raise torch.OutOfMemoryError

    Rehearsal.forward_backward_step = fail
    return in_a_rank("bf16", [])[0]


def test_running_out_of_memory_is_a_result():
    [result] = run_world(1, out_of_memory)
    text = report.as_text({"bf16": result | {"device": "H100"}}, 4, Wire())
    assert "bf16 ran out of memory. Try: --activation_checkpoint.mode full;" in text
    assert "The wire is a model" in text


# About 1.5 GiB on each rank in MXFP8.
LARGE = ["--model.flavor=16B_5layers", "--model_args.n_layers=3", "--model_args.dim=1024"]
LARGE += ["--training.seq_len=2048", "--training.local_batch_size=2", *degrees(ep=2)]
LARGE += ["--model_args.moe_args.num_experts=16", "--model_args.moe_inter_dim=512"]


BY_ALL_TO_ALL = "--mxfp8.exchange=all_to_all"


def real_peak(arm):
    trainer = tiny_trainer(*LARGE, BY_ALL_TO_ALL, bf16=arm == "bf16")
    trainer.metrics_processor.should_log = lambda step: False
    batches = trainer.batch_generator(trainer.dataloader)
    for _ in range(2):
        trainer.train_step(batches)
    return trainer.metrics_processor.device_memory_monitor.get_peak_stats().max_active_gib


@pytest.mark.gpu
def test_peer_memory_sends_the_all_to_all_s_bytes(tmp_path):
    words = "demo", "--gpus=4", "--arm=mxfp8", *TINY, *LARGE
    ours, theirs = (
        command(tmp_path, *words, f"--mxfp8.exchange={name}")[0]["mxfp8"]
        for name in ("peer_memory", "all_to_all")
    )
    assert (ours["exchange"], theirs["exchange"]) == ("peer_memory", "all_to_all")
    assert ours["bytes"]["all_to_all"] == pytest.approx(theirs["bytes"]["all_to_all"], rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("arm", ARMS)
def test_the_peak_is_that_of_a_real_rank(tmp_path, arm):
    results, _ = command(tmp_path, "demo", "--gpus=4", f"--arm={arm}", *TINY, *LARGE, BY_ALL_TO_ALL)
    peaks = run_nccl_world(4, real_peak, arm)
    print(f"{arm}: rehearsed {results[arm]['peak_gib']:.3f} GiB, real {peaks}")
    assert peaks == pytest.approx([results[arm]["peak_gib"]] * 4, rel=0.1)
    assert sum(results[arm]["split_ms"].values()) == pytest.approx(results[arm]["step_ms"])
