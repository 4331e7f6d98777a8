"""Exports, against what Transformers makes of them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from tests.export.jobs import JOBS, NO_BIAS, TOKENS, job, save_random_weights
from tests.oracle import error
from tests.titan.models import moe
from tests.worlds import TINY, run_world
from titan_mxfp8 import cli, convert
from titan_mxfp8.hosts.titan.hf import export as hf_export

CHECKPOINTS = JOBS | {"trained bias": job("llama4")}


def save_all(root):
    return {
        name: save_random_weights(*options, f"--job.dump_folder={root / name}")
        for name, options in CHECKPOINTS.items()
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("jobs")
    return root, run_world(1, save_all, root)[0]


@pytest.fixture
def export(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hf_export, "SHARD_BYTES", 100_000)

    def run(name, *words, out="hf"):
        options = [*TINY, *CHECKPOINTS[name], f"--job.dump_folder={saved[0] / name}"]
        options.append("--mxfp8.small_linears")
        return cli.main(["export", "demo", f"--out={out}", *options, *words])

    return run


def load(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("name", JOBS)
def test_transformers_computes_the_trainers_logits(export, saved, name):
    assert export(name) == 0
    model = load("hf", dtype=torch.float32, experts_implementation="eager")
    assert model.config.model_type == name.partition(",")[0]
    assert len(list(Path("hf").glob("*.safetensors"))) > 1
    assert error(model(TOKENS).logits, saved[1][name][1]) < 1e-4


def on_tiles(weight):
    """docs/numerics.md: each 32x32 tile has the smallest power of two not below amax / 448."""
    tiles = weight.double().unflatten(-1, (-1, 32)).unflatten(-3, (-1, 32))
    scales = (tiles.abs().amax((-1, -3), keepdim=True) / 448).log2().ceil().exp2()
    return ((tiles / scales).to(torch.float8_e4m3fn).double() * scales).view(weight.shape).float()


def is_converted(name, key, weight):
    excluded = any("exclude" in word for word in JOBS[name]) and (".wo." in key or "1.moe" in key)
    is_matrix = key.startswith("layers") and weight.ndim > 1 and not key.endswith("bias")
    if excluded or not is_matrix or "router" in key:
        return False
    fits = weight.shape[-1] % 32 == weight.shape[-2] % 32 == 0
    return ".experts." in key or ("--mxfp8.linears" in JOBS[name] and fits)


@pytest.mark.parametrize("gpt_oss", [False, True])
def test_those_tiles_are_what_the_gemms_use(gpt_oss):
    layer, x = convert(moe(gpt_oss=gpt_oss)), torch.randn(1, 64, 64)
    expected = layer(x)
    for weight in (weight for weight in layer.experts.parameters() if weight.ndim == 3):
        weight.detach().copy_(on_tiles(weight.bfloat16()))
    assert torch.equal(layer(x), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", JOBS)
def test_mxfp8_holds_the_values_of_the_gemms(export, saved, name, monkeypatch):
    """The oracle is the bf16 export of a checkpoint that holds those values."""
    state = {
        k: on_tiles(w) if is_converted(name, k, w) else w for k, w in saved[1][name][0].items()
    }
    dcp.save(state, checkpoint_id="tiles/checkpoint/step-1", no_dist=True)
    assert export(name, "--job.dump_folder=tiles", out="expected") == 0
    assert export(name, "--format=mxfp8") == 0
    expected = load("expected").state_dict()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # so it dequantizes
    torch.testing.assert_close(load("hf").state_dict(), expected, rtol=0, atol=0)

    # As on a GPU, where Transformers keeps the weights in FP8.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    state = load("hf").state_dict()
    for key in [key for key in state if key.endswith("_scale_inv")]:
        scales, key = state.pop(key).float(), key.removesuffix("_scale_inv")
        state[key] = (state[key].float() * scales.repeat_interleave(32, -1)).bfloat16()
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("backend", "small_ones"), [("auto", False), ("reference", True)])
def test_a_cpu_leaves_the_linears_that_a_gpu_left(export, backend, small_ones):
    words = "--format=mxfp8", "--mxfp8.no-small_linears", f"--mxfp8.backend={backend}"
    assert export("deepseek_v3", *words) == 0
    keys = json.loads(Path("hf/model.safetensors.index.json").read_bytes())["weight_map"]
    in_fp8 = [key for key in keys if key.endswith("_scale_inv")]
    assert any(".experts." in key for key in in_fp8)
    assert any(".self_attn." in key for key in in_fp8) == small_ones


def test_mxfp8_experts_take_half_the_room(export):
    def room(folder):
        files = map(load_file, Path(folder).glob("*.safetensors"))
        return sum(w.nbytes for file in files for key, w in file.items() if ".experts." in key)

    assert export("qwen3_moe", out="bf16") == export("qwen3_moe", "--format=mxfp8") == 0
    assert room("hf") / room("bf16") == 33 / 64


@pytest.mark.parametrize("name", ["deepseek_v2", "gpt_oss", "llama4_text", "qwen3_moe"])
def test_the_byte_tokenizer_comes_along(export, name):
    assert export(name) == 0
    tokenizer, text = AutoTokenizer.from_pretrained("hf"), " <0x41> é\n\t𝛑 ."
    assert tokenizer(text).input_ids == list(text.encode())
    assert (tokenizer.decode(list(text.encode())), tokenizer.eos_token_id) == (text, 255)
    model = load("hf")
    assert model.generation_config.eos_token_id == 255
    assert model.generate(TOKENS[:1], min_new_tokens=2, max_new_tokens=2).shape == (1, 34)


def test_a_hugging_face_tokenizer_comes_along_without_the_weights_beside_it(export):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1, "<e>": 2}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    Path("assets").mkdir()
    tokenizer.save("assets/tokenizer.json")
    Path("assets/tokenizer_config.json").write_text('{"eos_token": "<e>"}')
    Path("assets/chat_template.jinja").write_text("b")
    Path("assets/model.safetensors").write_text("the weights that the run started from")
    assert export("qwen3_moe", "--model.hf_assets_path=assets") == 0
    tokenizer = AutoTokenizer.from_pretrained("hf")
    assert (tokenizer("b a <e>").input_ids, tokenizer.chat_template) == ([1, 0, 2], "b")
    assert load("hf").config.eos_token_id == 2


@pytest.mark.parametrize(
    "name, words, message",
    [
        ("trained bias", [], "has a trained expert_bias"),
        ("trained bias", job("llama4", NO_BIAS), "expert_bias is [4] in"),
        ("qwen3_moe", ["--model_args.n_layers=1"], "but absent in the model"),
        ("qwen3_moe", ["--model_args.moe_inter_dim=32"], "but [6, 32, 64] in the model"),
        ("qwen3_moe", ["--model_args.moe_args.route_scale=2"], "route_scale is 2, but"),
        ("gpt_oss", ["--model_args.swiglu_limit=5"], "needs 7.0"),
        ("deepseek_v2", ["--model_args.moe_args.route_norm=true"], "needs False"),
        ("deepseek_v3", ["--model_args.rope_factor=0.5"], "needs 1 or more"),
        ("qwen3_moe", ["--step=2"], "has: 1."),
        ("qwen3_moe", ["--job.dump_folder=none"], "holds no whole checkpoint"),
        ("trained bias", ["--job.dump_folder=none"], "job.dump_folder. Transformers' form of"),
        ("qwen3_moe", ["--format=mxfp8", "--mxfp8.exclude=layers.9"], "matches no module"),
        ("qwen3_moe", ["--out=."], "a folder inside it"),
        ("qwen3_moe", [f"--out={__file__}"], "is no empty folder"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_left(export, name, words, message, capsys):
    assert export(name, *words) == 2
    assert message in capsys.readouterr().err
    assert not any(Path().iterdir())


def test_only_a_whole_checkpoint_gives_a_folder(export, saved, capsys):
    for step in (1, 9, 10, 11):
        shutil.copytree(saved[0] / "qwen3_moe/checkpoint/step-1", f"run/checkpoint/step-{step}")
    Path("run/checkpoint/step-11/.metadata").unlink()  # its save was cut short
    (data,) = Path("run/checkpoint/step-10").glob("*.distcp")
    data.write_bytes(data.read_bytes()[:-1000])
    assert export("qwen3_moe", "--job.dump_folder=run") == 2
    assert "cannot export run/checkpoint/step-10" in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["run"]

    Path(".hf.partial/model").mkdir(parents=True)  # as a killed export leaves it
    Path(".hf.partial/model/stale.safetensors").touch()
    assert export("qwen3_moe", "--job.dump_folder=run", "--step=9") == 0
    assert sorted(path.name for path in Path().iterdir()) == ["hf", "run"]
    index = json.loads(Path("hf/model.safetensors.index.json").read_text())["weight_map"]
    assert index == {key: f.name for f in Path("hf").glob("*.safetensors") for key in load_file(f)}
    assert len({file.stat().st_mode for file in Path("hf").iterdir()}) == 1
