import pytest

from titan_mxfp8 import resources
from titan_mxfp8.errors import UsageError
from titan_mxfp8.resources import find_config
from titan_mxfp8.tools.train.checks import check_world
from titan_mxfp8.tools.train.config import load_config

DEMO = find_config("demo").read_text()
PIPELINE, TENSOR = (f"--parallelism.{kind}_parallel_degree 2" for kind in ("pipeline", "tensor"))
SCHEDULE = "--parallelism.pipeline_parallel_schedule"
SPLIT = f"{PIPELINE} {SCHEDULE} InterleavedZeroBubble"
RESHARD = "--parallelism.fsdp_reshard_after_forward always"


def load_text(tmp_path, text, *options, encoding="utf-8"):
    path = tmp_path / "run.toml"
    path.write_bytes(text.encode(encoding))
    return load_config(path, options)


@pytest.mark.parametrize(
    "path", sorted(resources.folder("train_configs").glob("*.toml")), ids=lambda path: path.stem
)
def test_shipped_configs_read_as_torchtitan_reads_them(path):
    from torchtitan.config import ConfigManager

    stock = ConfigManager().parse_args([f"--job.config_file={path}"])
    assert load_config(path.stem).to_dict() == stock.to_dict()


def test_a_file_saved_on_windows(tmp_path):
    clean = load_text(tmp_path, DEMO).to_dict()
    assert load_text(tmp_path, DEMO.replace("\n", "\r\n"), encoding="utf-8-sig").to_dict() == clean


def test_the_plugin_is_implied(tmp_path):
    config = load_text(tmp_path, '[model]\nconverters = ["mxfp8"]\n[mxfp8]\nlinears = true')
    assert config.mxfp8.linears


def test_a_config_module_of_the_users_own(tmp_path, monkeypatch):
    (tmp_path / "my_sections.py").write_text(
        "from dataclasses import dataclass, field\n"
        "@dataclass\nclass Mine:\n    depth: int = 1\n"
        "@dataclass\nclass JobConfig:\n    mine: Mine = field(default_factory=Mine)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    text = '[job]\ncustom_config_module = "my_sections"\n[mxfp8]\nlinears = true'
    config = load_text(tmp_path, text, "--mine.depth", "3")
    assert (config.mine.depth, config.mxfp8.linears) == (3, True)


@pytest.mark.parametrize(
    ("words", "section", "key", "value"),
    [
        ("--training.steps 7", "training", "steps", 7),
        ("--training.seq-len=4_096", "training", "seq_len", 4096),
        ("--training.global_batch_size -1", "training", "global_batch_size", -1),
        ("--optimizer.lr .5", "optimizer", "lr", 0.5),
        ("--compile.enable", "compile", "enable", True),
        ("--validation.enable false", "validation", "enable", False),
        ("--validation.no-enable", "validation", "enable", False),
        ("--debug.seed None", "debug", "seed", None),
        ("--job.description 12", "job", "description", "12"),
        ("--mxfp8.exclude layers.1,attention", "mxfp8", "exclude", ["layers.1", "attention"]),
        ("--model.converters=", "model", "converters", []),
    ],
)
def test_overrides(words, section, key, value):
    assert getattr(getattr(load_config("demo", words.split()), section), key) == value


def test_the_bf16_section_is_for_that_arm_and_yields_to_the_command_line(tmp_path):
    key = "activation_checkpoint.mode"
    config = load_text(tmp_path, f'[activation_checkpoint]\nmode = "none"\n[bf16]\n{key} = "full"')
    assert config.activation_checkpoint.mode == "none"
    for words, mode in (([], "full"), ([f"--{key}", "selective"], "selective")):
        config = load_config(tmp_path / "run.toml", words, bf16=True)
        assert config.activation_checkpoint.mode == mode
    words = ["--bf16.activation_checkpoint.selective_ac_option", "4"]
    assert load_config("demo", words, bf16=True).activation_checkpoint.selective_ac_option == "4"


def test_bf16_removes_only_the_mxfp8_converters():
    names = "--model.converters=mxfp8,quantize.linear.float8,quantize.grouped_mm.mx"
    assert load_config("demo", [names], bf16=True).model.converters == ["quantize.linear.float8"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("[model\n", "not valid TOML.*line 1"),
        ("[trainig]\nsteps = 1", 'unknown key trainig. Did you mean "training"'),
        ("[mxfp8]\nzzz = 1", "unknown key mxfp8.zzz. Use one of: .*linears"),
        ("training = 3", r"training is 3, but must be a \[section\]"),
        ('[mxfp8]\nlinears = "false"', 'mxfp8.linears is "false", but must be true or false'),
        ('[mxfp8]\nexclude = "layers.1"', "mxfp8.exclude is .*must be a list"),
        ("[bf16]\noptimizer.lr = 1", "bf16.optimizer.lr cannot be set"),
        ('[bf16]\nparallelism = "never"', "bf16.parallelism cannot be set"),
        ("[bf16]\nactivation_checkpoint.mode = 1", "bf16.activation_checkpoint.mode is 1, but"),
        ('[mxfp8]\ndispatch = "fp4"', 'dispatch is "fp4", but must be one of "mxfp8", "bf16"'),
        ("[training]\nsteps = true", "training.steps is true, but must be a whole number"),
        ("[training]\nsteps = 0", "training.steps is 0, but must be above 0"),
        ("[optimizer]\nlr = nan", "optimizer.lr is nan"),
        ("[validation]\nsteps = 0", r"\[validation\] validation steps must be positive"),
        ("[validation]\nenable = true\nseq_len = 4096", "validation.seq_len is 4096.*2048"),
        ('[model]\nname = "deepseek"', 'model.name: "deepseek" is unknown.*deepseek_v3'),
        ('[model]\nflavor = "huge"', 'model.flavor: "huge" is unknown.*8B'),
        ('[model]\nconverters = ["mxfp"]', 'model.converters: "mxfp" .*Did you mean "mxfp8"'),
        ('[training]\ndataset = "wiki"', 'training.dataset: "wiki" is unknown.*files'),
        ('[compile]\ncomponents = ["modle"]', 'compile.components: "modle" is unknown'),
        (
            '[model]\nconverters = ["mxfp8"]\n[parallelism]\nexpert_parallel_comm_backend="deepep"',
            "cannot use DeepEP",
        ),
        ('[job]\ncustom_config_module = "absent"', "No module named 'absent'"),
    ],
)
def test_bad_files(tmp_path, text, message):
    with pytest.raises(UsageError, match=f"run.toml.*{message}"):
        load_text(tmp_path, text)


def test_a_file_that_is_not_utf8(tmp_path):
    with pytest.raises(UsageError, match="UTF-8"):
        load_text(tmp_path, DEMO, encoding="utf-16")


@pytest.mark.parametrize(
    ("source", "words", "message"),
    [
        ("absent.toml", "", "no config file absent.toml.*demo"),
        ("demo", "--training.steps", "--training.steps needs a value"),
        ("demo", "--training.steps many", 'training.steps is "many"'),
        (
            "demo",
            "--comm.mode fake_backend --parallelism.expert_parallel_degree 2",
            "titan-mxfp8 rehearse",
        ),
        ("demo", "--lr_scheduler.total_steps 30", "must be at least training.steps, 60"),
        ("demo", "--lr_scheduler.min_lr_factor -1", "must be from 0 to 1"),
        ("demo", "--compile.enable --compile.backend indutcor", 'Did you mean "inductor"'),
        ("demo", "--profiling.enable_profiling --profiling.profile_freq 2", "at least .*4"),
        ("demo", "--experimental.custom_import ./mine.py", "the name of a module"),
        ("demo", "--job.custom_config_module math", "has no dataclass JobConfig"),
        ("demo", f"{PIPELINE} --model.name qwen3 --model.flavor tiny", "cannot pipeline qwen3"),
        ("demo", f"{PIPELINE} --validation.seq_len 64", "batches of one shape"),
        ("demo", f"{PIPELINE} {SCHEDULE} DualPipeV", "cannot validate under DualPipeV"),
        ("demo", f"{PIPELINE} {SCHEDULE} zbvzerobubble", "cannot validate under zbv"),
        ("demo", f"{SPLIT} {RESHARD}", "loses gradients"),
        (
            "demo",
            f"{SPLIT} --activation_checkpoint.mode selective"
            " --activation_checkpoint.selective_ac_option op",
            "recomputes twice",
        ),
        ("demo", f"{TENSOR} --validation.seq_len 15", "must be a multiple of 2"),
        ("demo", f"{TENSOR} --parallelism.enable_async_tensor_parallel", "needs compile.enable"),
        ("demo", "--steps 3", "unknown key steps"),
        ("demo", "--training.steps.x 3", '"steps" is no section'),
        ("demo", "--mxfp8.exclude a b", 'unexpected argument "b"'),
    ],
)
def test_bad_command_lines(source, words, message):
    with pytest.raises(UsageError, match=message):
        load_config(source, words.split())


@pytest.mark.parametrize(
    ("words", "ranks", "message"),
    [
        ("--parallelism.expert_parallel_degree=8", 4, "a multiple of 8 ranks, but the job has 4"),
        ("--parallelism.data_parallel_shard_degree=2", 4, "need 2 ranks, but the job has 4"),
        ("--training.global_batch_size=24", 2, "is 24, but must be a multiple of 16"),
        (
            "--parallelism.tensor_parallel_degree=2 --parallelism.expert_parallel_degree=2",
            2,
            "at least two FSDP ranks",
        ),
        (f"{TENSOR} --model.name gpt_oss --model.flavor tiny", 2, "mixes bf16 and fp32"),
        ("--checkpoint.create_seed_checkpoint", 1, "checkpoint.enable"),
    ],
)
def test_configs_that_do_not_fit_the_ranks(words, ranks, message):
    with pytest.raises(UsageError, match=message):
        check_world(load_config("demo", words.split()), ranks)


def test_a_schedule_from_a_file_may_reshard_unless_it_has_weight_passes(tmp_path):
    csv = tmp_path / "schedule.csv"
    words = f"{PIPELINE} {RESHARD} --validation.no-enable {SCHEDULE}_csv {csv}".split()
    csv.write_text("0F0,0B0\n1F0,1B0\n")
    assert load_config("demo", words).parallelism.fsdp_reshard_after_forward == "always"
    csv.write_text("0F0,0I0,0W0\n1F0,1I0,1W0\n")
    with pytest.raises(UsageError, match="loses gradients"):
        load_config("demo", words)


@pytest.mark.parametrize("key", ["profiling.enable_memory_snapshot", "training.enable_cpu_offload"])
def test_what_needs_a_gpu_is_refused_without_one(key, monkeypatch):
    monkeypatch.setattr("torch.accelerator.is_available", lambda: False)
    with pytest.raises(UsageError, match=f"{key} needs a GPU"):
        load_config("demo", [f"--{key}"])
