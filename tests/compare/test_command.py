"""The whole command, with the real trainer in real workers."""

import json
import sysconfig
from pathlib import Path

import pytest

from tests.worlds import TINY
from titan_mxfp8 import cli
from titan_mxfp8.errors import UsageError
from titan_mxfp8.tools.compare import schedule
from titan_mxfp8.tools.compare.plan import make_plan

TEXT = Path(sysconfig.get_path("stdlib"), "argparse.py")
OPTIONS = [
    *TINY,
    "--model.name=qwen3",
    "--training.dataset=files",
    "--validation.dataset=files",
    f"--training.dataset_path={TEXT}",
]

# Modules that plant a fault in the worker that imports them. `cli.main` imports them too.
NO_EXPERT_GRADIENTS = """
import sys
from titan_mxfp8.backends import reference

if sys.argv[0].endswith("worker.py"):
    reference.weight_grad = lambda a, b, routing, out, **options: [part.zero_() for part in out]
"""
NAN_THEN_CRASH = """
import os, sys, torch
from titan_mxfp8.backends import reference

def combine(rows, routing, dtype, *_):
    if torch.initial_seed() == 1:
        os.kill(os.getpid(), 9)
    return torch.full((len(routing.row_TK), rows.shape[1]), torch.nan, dtype=dtype)

if sys.argv[0].endswith("worker.py"):
    reference.combine = combine
"""


@pytest.fixture(autouse=True)
def faults(tmp_path, monkeypatch):
    (tmp_path / "no_expert_gradients.py").write_text(NO_EXPERT_GRADIENTS)
    (tmp_path / "nan_then_crash.py").write_text(NAN_THEN_CRASH)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def test_a_planted_fault_is_worse_and_finished_runs_are_reused(capsys):
    command = ["compare", "demo", "--seeds=3", "--jobs=2", "--out=out", *OPTIONS]
    command += ["--experimental.custom_import=no_expert_gradients"]
    command += ["--training.steps=22", "--metrics.log_freq=5", "--metrics.enable_tensorboard"]
    assert cli.main(command) == 3
    saved = json.loads(Path("out/report.json").read_text())
    planted = saved["arms"]["mxfp8"]
    assert saved["measure"] == "held-out loss at step 22"
    assert planted["verdict"] == "worse"
    assert abs(saved["arms"]["control"]["gap"]["mean"]) < planted["gap"]["mean"] / 3
    assert [layer["errors"]["weight_gradient"] for layer in planted["layers"]] == [1, 1]
    assert planted["tokens_per_second"] is None  # the runs shared the machine

    # A pair starts from the same weights and batch, and other seeds do not.
    bf16, control, ours = (
        [run["training_curve"]["1"] for run in saved["arms"][name]["runs"]]
        for name in ("bf16", "control", "mxfp8")
    )
    assert bf16 == control and len(set(bf16)) == 3
    assert ours == pytest.approx(bf16, rel=1e-4)

    capsys.readouterr()
    assert cli.main([*command, "--jobs=1"]) == 3
    assert "0 run(s) to train, 9 reused" in capsys.readouterr().err
    assert json.loads(Path("out/report.json").read_text()) == saved

    # A run that was killed in its layer check is the only one to start again.
    (first,) = Path("out/runs").glob("mxfp8-seed0-*")
    (first / "result.json").write_text("{}")
    assert cli.main(command) == 3
    assert "1 run(s) to train, 8 reused" in capsys.readouterr().err
    assert (
        json.loads(Path("out/report.json").read_text())["arms"]["mxfp8"]["layers"]
        == planted["layers"]
    )

    # TorchTitan's own event files give the same report.
    runs = []
    for name in ("bf16", "mxfp8"):
        runs += ["--runs", name, *sorted(map(str, Path("out/runs").glob(f"{name}*/tb")))]
    assert cli.main(["compare", *runs, "--out=events"]) == 3
    again = json.loads(Path("events/report.json").read_text())
    assert again["arms"]["mxfp8"]["gap"] == pytest.approx(planted["gap"], abs=1e-6)


def one_arm(arm, seeds):
    plan = make_plan("demo", OPTIONS, [arm], seeds, 1, Path("out"))
    plan.folders = {arm: plan.folders[arm]}
    return plan


def test_a_nan_is_kept_as_a_result_and_a_crash_is_tried_again():
    plan = one_arm("experimental.custom_import=nan_then_crash", seeds=2)
    ((nan, crash),) = schedule.run_all(plan, jobs=1, nproc=1).values()
    assert nan.failure == "NaN or Inf at step 1"
    assert crash.failure.startswith("crashed: Killed")
    (folders,) = plan.folders.values()
    assert [folder.is_settled() for folder in folders] == [True, False]


def test_a_refusal_of_the_converter_ends_the_comparison():
    with pytest.raises(UsageError, match=r'exclude=layers\.9: .*"layers\.9" matches no module'):
        schedule.run_all(one_arm("exclude=layers.9", seeds=2), jobs=1, nproc=1)


@pytest.mark.parametrize(
    "words, message",
    [
        ([], "needs a config"),
        (["demo", "--seeds=0"], "--seeds is 0"),
        (["demo", "--tolerance=nan"], "percentage above 0"),
        (["--runs", "bf16", "a", "--seeds=2"], "leave out --seeds"),
        (["--load=report.json", "demo"], "leave out demo"),
        (["--load=report.json"], "cannot read report.json"),
        (["demo", *OPTIONS, "--out=taken"], "Not a directory"),
        (["demo", *OPTIONS, "--out=nan_then_crash.py"], "cannot write to"),
    ],
)
def test_bad_input_gets_a_message(words, message, capsys):
    Path("taken").mkdir()
    Path("taken/runs").touch()
    assert cli.main(["compare", *words]) == 2
    assert message in capsys.readouterr().err
