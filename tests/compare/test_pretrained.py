import argparse
import json
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from scipy import stats
from tokenizers import Tokenizer, models

from tests.oracle import error
from titan_mxfp8 import cli
from titan_mxfp8.tools.compare.pretrained import FastCPUGemms

SIZES = {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
TEXT = Path(argparse.__file__).read_bytes()[:1000]
LOUD = "model.layers.2.mlp.experts"
GEMMS = ("_proj", ".experts", "lm_head")


@pytest.fixture(autouse=True)
def text_and_tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    Path("text.txt").write_bytes(TEXT)
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("model")


def save(config_class=transformers.Qwen3MoeConfig, gain=1.0, **options):
    """A model whose third layer's experts are `gain` times as loud as the others'."""
    moe = {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 4}
    config = config_class(**SIZES, **moe | options, num_hidden_layers=4, intermediate_size=32)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with torch.no_grad():
        model.lm_head.weight.mul_(10)
        if gain != 1:
            model.get_submodule(LOUD).down_proj.mul_(gain)
    model.save_pretrained("model")


def compare(*words):
    options = ["--pretrained=model", "--text=text.txt", "--seq-len=32", "--tokens=200", "--out=out"]
    return cli.main(["compare", *options, *words])


@contextmanager
def each_layer_checked(model):
    """Each layer with a GEMM, against a plain call on the same input.

    Not the logits: a sum in another order flips the last bit of a few values, and each later cast
    to MXFP8 magnifies that.
    """
    layers, calls = [m for n, m in model.named_modules() if n.endswith(GEMMS)], []
    for layer in layers:
        layer.register_forward_hook(lambda *call: calls.append(call))
    yield
    assert {layer for layer, *_ in calls} == {*layers}
    assert max(error(out, layer.forward(*inputs)) for layer, inputs, out in calls) < 2**-8


def test_the_figures_are_those_of_two_plain_loads(capsys):
    save(gain=1000)
    status = compare("--tolerance=5")
    record = json.loads(Path("out/pretrained.json").read_text())
    assert (status, record["verdict"], record["version"]) == (0, "matches", 1)

    tokens = torch.tensor(list(TEXT[: 6 * 32])).view(6, 32)
    losses, predictions = [], []
    for name in ("grouped_mm", "mxfp8"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "model", experts_implementation=name
        )
        with torch.no_grad(), each_layer_checked(model), FastCPUGemms():
            logits = torch.cat([model(batch).logits for batch in tokens.split(4)]).double()
        predictions.append(torch.distributions.Categorical(logits=logits[:, :-1]))
        losses.append(-predictions[-1].log_prob(tokens[:, 1:]).mean(1))
    interval = stats.ttest_rel(losses[1], losses[0]).confidence_interval(0.9)
    gap = [losses[1].mean() - losses[0].mean(), *interval]
    ours = record["arms"]["mxfp8"]
    assert list(ours["gap"].values()) == pytest.approx(
        [float(x / losses[0].mean()) for x in gap], abs=1e-6
    )
    assert ours["kl"] == pytest.approx(
        torch.distributions.kl_divergence(*predictions).mean().item(), 1e-3
    )

    assert record["exclude"] == [LOUD] and len(record["layers"]) == 4
    assert 0 < record["arms"]["with exclude"]["kl"] < ours["kl"] / 3
    assert f"median KL: {LOUD}\n" in capsys.readouterr().out


def test_a_model_that_goes_nan_in_mxfp8_is_worse(monkeypatch):
    save()
    functions = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS
    monkeypatch.setitem(functions._global_mapping, "mxfp8", lambda _, x, *__: x * torch.nan)
    Path("text.jsonl").write_text(json.dumps({"code": TEXT.decode()}))
    assert compare("--text=text.jsonl", "--column=code") == 3


def lose_a_weight():
    save()
    weights = load_file("model/model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, "model/model.safetensors")


@pytest.mark.parametrize(
    "prepare, words, message",
    [
        (save, ["--text=none.txt"], "matches no file"),
        (save, ["--text="], "needs --text"),
        (save, ["--seeds=2"], "leave out --seeds"),
        (save, ["--seq-len=1"], "--seq-len is 1"),
        (save, ["--tokens=40"], "2 or more different sequences"),
        (lambda: Path("text.txt").write_text("a" * 999), [], "2 or more different sequences"),
        (lambda: None, [], "Transformers cannot load model"),
        (lose_a_weight, [], "lacks lm_head.weight"),
        (lambda: save(max_position_embeddings=16), [], "takes 16"),
        (lambda: save(transformers.LlamaConfig), [], "LlamaForCausalLM has none"),
        (lambda: save(moe_intermediate_size=48), [], "multiple of 32"),
    ],
)
def test_bad_input_is_refused(prepare, words, message, capsys):
    prepare()
    assert compare(*words) == 2
    assert message in capsys.readouterr().err
    assert not Path("out/pretrained.json").exists()
