"""A run starts from the weights and data that the user asked for, or is refused."""

import math
import os
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.tensor import DTensor
from torchtitan.hf_datasets import text_datasets

from tests.worlds import in_a_world, losses, tiny_trainer
from titan_mxfp8.errors import DivergedError, UsageError
from titan_mxfp8.tools.train.config import load_config

SIZES = ["dim=8", "n_layers=1", "moe_inter_dim=8", "n_heads=1", "n_kv_heads=1", "head_dim=8"]
SMALL = [
    "--model.name=qwen3",
    *(f"--model_args.{size}" for size in SIZES),
    "--training.steps=4",
    "--training.dataset=files",
    "--training.dataset_path=numbers.txt",
    "--training.mixed_precision_param=float32",
    "--checkpoint.enable",
    "--checkpoint.interval=2",
]
FOLDER = Path("outputs/demo/checkpoint")
FULL = "--checkpoint.no-last_save_model_only"
ELSEWHERE = "--job.dump_folder=elsewhere"


def trainer(*options):
    if dist.get_rank() == 0 and not Path("numbers.txt").exists():
        Path("numbers.txt").write_text(" ".join(str(n * n) for n in range(500)))
    dist.barrier()
    return tiny_trainer(*SMALL, *options, bf16=True)


def train(*options):
    return losses(trainer(*options))


def refused(message, *options):
    with pytest.raises(UsageError, match=message):
        train(*options)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("initial_load_path=x", "initial_load_path needs checkpoint.enable"),
        ("initial_load_in_hf", "initial_load_in_hf needs checkpoint.enable"),
        ("load_step=2", "load_step needs checkpoint.enable"),
        ("enable initial_load_in_hf_quantized", "needs checkpoint.initial_load_in_hf"),
        ("enable initial_load_in_hf no_initial_load_model_only", "needs .*initial_load_model_only"),
        ("enable last_save_in_hf no_last_save_model_only", "needs .*last_save_model_only"),
        ("enable create_seed_checkpoint initial_load_path=x", "saves random weights"),
        ("enable create_seed_checkpoint load_only", "saves nothing"),
    ],
)
def test_settings_that_torchtitan_would_ignore_or_trip_over(words, message):
    with pytest.raises(UsageError, match=message):
        load_config("demo", [f"--checkpoint.{word}" for word in words.split()])


@in_a_world(1)
def test_a_version_1_checkpoint_resumes_at_its_position():
    with tarfile.open(Path(__file__).with_name("checkpoint_version1.tar.xz")) as archive:
        archive.extractall(FOLDER, filter="data")
    # What 0.2.0 logged, in the run that wrote it.
    assert train() == pytest.approx({3: 6.24940, 4: 6.27162}, abs=2e-5)


@in_a_world(1)
def test_a_fine_tune():
    scratch = train("--job.dump_folder=base")
    start = "--checkpoint.initial_load_path=base/checkpoint/step-4"
    tuned = train(start)
    assert tuned[1] < scratch[1]

    shutil.rmtree(FOLDER / "step-4")
    assert train(start) == {3: tuned[3], 4: tuned[4]}
    shutil.rmtree(FOLDER / "step-4")
    other = "--checkpoint.initial_load_path=base/checkpoint/step-2"
    refused("holds a run that started from .*base/checkpoint/step-4", other)

    (FOLDER / "step-2/.metadata").unlink()  # killed in its first save
    refused("load_step is 2, but .* has no whole checkpoint", start, "--checkpoint.load_step=2")
    assert train(start) == tuned

    refused("load_step is 2", ELSEWHERE, "--checkpoint.load_step=2")
    for path in ("absent", "base/checkpoint"):
        refused("holds no checkpoint", ELSEWHERE, f"--checkpoint.initial_load_path={path}")
    refused("only weights", ELSEWHERE, start, "--checkpoint.no-initial_load_model_only")
    os.truncate("base/checkpoint/step-4/__0_0.distcp", 1000)
    refused("base/checkpoint/step-4 cannot be loaded", ELSEWHERE, start)


@in_a_world(1)
def test_a_second_run_in_the_folder_of_a_finished_one():
    train()
    refused(r"is finished.* 4\. It holds only weights")
    refused("only weights.*initial_load_path", "--training.steps=6")
    earlier = ["--checkpoint.load_step=2", FULL]
    refused("goes on to step 4, and would mix two runs", *earlier)
    assert list(train(*earlier, "--checkpoint.load_only")) == [3, 4]
    (FOLDER / "step-4").rename("moved")
    refused(r"tok_embeddings.weight is \[256, 8\]", *earlier, "--model_args.vocab_size=512")
    refused("it lacks layers.1", *earlier, "--model_args.n_layers=2")
    refused("no place for .*k_norm", *earlier, "--model_args.no-qk_norm")
    refused("exclude_from_loading.*optimizer", *earlier, "--checkpoint.exclude_from_loading=adam")
    assert list(train(*earlier)) == [3, 4]
    refused("is finished.*To go on, raise training.steps")
    assert list(train("--training.steps=5")) == [5]


@in_a_world(1)
def test_a_resumed_run_follows_its_config():
    rows = text_datasets.Dataset.from_dict({"text": ["abc" * 100] * 8})
    stream = text_datasets.DatasetConfig("", lambda path: rows, lambda row: row["text"])
    text_datasets.DATASETS["stream"] = stream

    def resumed(steps, *options):
        run = trainer(FULL, f"--training.steps={steps}", *options)
        assert list(losses(run)) == [steps]
        return run

    resumed(1)
    assert resumed(2).dataloader.position == 4
    assert resumed(3, "--training.seq_len=16").dataloader.position == 2
    before = resumed(4, "--training.dataset=stream").model_parts[0].output.weight
    run = resumed(5, "--optimizer.lr=0", "--optimizer.beta1=0.5")
    assert run.dataloader.position == 2
    assert torch.equal(run.model_parts[0].output.weight, before)
    assert run.optimizers.optimizers[0].param_groups[0]["betas"] == (0.5, 0.95)

    run.checkpointer.states["titan_mxfp8"]["version"] = 3
    run.checkpointer.save(6)
    refused("version 3.*Upgrade", "--training.steps=9")


@in_a_world(2)
def test_a_hugging_face_checkpoint_must_fit():
    source = trainer("--model_args.n_layers=4")
    weights = get_model_state_dict(source.model_parts[0])
    weights = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in weights.items()}
    weights = source.checkpointer.sd_adapter.to_hf(weights)
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    if dist.get_rank() == 0:
        Path("hf").mkdir()
        save_file({k: v.clone() for k, v in weights.items()}, "hf/model.safetensors")
    start = ["--checkpoint.initial_load_path=hf", "--parallelism.expert_parallel_degree=2"]
    refused("holds no checkpoint.*initial_load_in_hf", *start)
    start.append("--checkpoint.initial_load_in_hf")
    refused("no place for model.layers.2", *start, "--model_args.n_layers=2")

    run = trainer(*start, "--model_args.n_layers=4", "--debug.seed=1")
    run.checkpointer.load()
    got, wanted = (t.model_parts[0].layers["3"].moe.experts.w2 for t in (run, source))
    assert torch.equal(got.full_tensor(), wanted.full_tensor())


@in_a_world(2)
def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint():
    for log_freq, step in ((1, 3), (100, 4)):  # found in the log, or only before a save
        options = [f"--metrics.log_freq={log_freq}", f"--job.dump_folder=to{step}"]
        run = trainer("--training.steps=8", "--checkpoint.async_mode=async", *options)
        loss_fn = run.loss_fn
        run.loss_fn = lambda *args, run=run, loss_fn=loss_fn: (
            loss_fn(*args) * (math.nan if (run.step, dist.get_rank()) == (3, 1) else 1)
        )
        with pytest.raises(DivergedError, match=f"step {step}.*checkpoint/step-2"):
            losses(run)
        assert os.listdir(f"to{step}/checkpoint") == ["step-2"]
        assert Path(f"to{step}/checkpoint/step-2/.metadata").exists()


@in_a_world(1)
def test_a_full_disk():
    with mock.patch.object(dcp.FileSystemWriter, "write_data", side_effect=OSError(28, "No space")):
        refused("step-2 cannot be saved.*No space")
