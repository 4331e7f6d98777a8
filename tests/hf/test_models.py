"""Whole models, through `experts_implementation` and `convert`."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from tests.hf.models import MODELS, build, experts_of, grads_of, loss_of, tokens_on
from tests.oracle import assert_same, error
from titan_mxfp8 import convert
from titan_mxfp8.nn.linear import MXFP8Linear

EVERYTHING = {"linears": True, "small_linears": True}


@pytest.mark.parametrize("name", MODELS)
def test_training_follows_transformers_own(name, device):
    def losses(implementation, seed):
        model = build(name, implementation, seed).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        for _ in range(6):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16):
                loss = loss_of(model, device)
            loss.backward()
            optimizer.step()
            yield loss.item()

    def mean_losses(implementation):
        """In one run, bf16 itself ends up to 1% from fp32."""
        return torch.tensor([list(losses(implementation, s)) for s in range(3)]).mean(0).tolist()

    ours = mean_losses("mxfp8")
    assert ours[-1] < 0.8 * ours[0]
    assert ours == pytest.approx(mean_losses("eager"), rel=0.02)


@pytest.mark.parametrize("name", ["mixtral", "llama4_text"])
def test_a_saved_model_loads_with_it_or_switches_to_it_and_back(name, tmp_path):
    model = build(name, "eager")
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="mxfp8")
    before = loss_of(model)
    model.set_experts_implementation("mxfp8")
    assert loss_of(loaded) == loss_of(model) != before
    model.set_experts_implementation("eager")
    assert loss_of(model) == before == loss_of(build(name, "eager"))
    assert loss_of(convert(model)) == loss_of(loaded)


@pytest.mark.parametrize("options", [{}, EVERYTHING])
def test_fp32_under_fp16_autocast(device, options):
    def grads(model):
        with torch.autocast(device.type, torch.float16):
            loss = loss_of(model.to(device), device)
        (1024 * loss).backward()
        return experts_of(model).down_proj.grad

    ours = grads(convert(build("qwen3_moe", "eager", num_experts_per_tok=4), **options))
    assert 0.01 < error(ours, grads(build("qwen3_moe", "eager", num_experts_per_tok=4))) < 0.2


def test_convert_takes_the_layers_that_it_is_asked_for():
    model = build("deepseek_v3", "eager", num_hidden_layers=2, tie_word_embeddings=True)
    stock, keys = copy.deepcopy(model), list(model.state_dict())
    convert(model, exclude=["layers.0", "o_proj"], backend="reference", **EVERYTHING)
    linears = {n.rpartition(".")[2] for n, m in model.named_modules() if type(m) is MXFP8Linear}
    assert linears == {f"{n}_proj" for n in ("q_a", "q_b", "kv_b", "gate", "up", "down")} | {
        "kv_a_proj_with_mqa"
    }
    assert list(model.state_dict()) == keys
    ours, theirs = (m(tokens_on(), output_hidden_states=True).hidden_states for m in (model, stock))
    assert torch.equal(ours[1], theirs[1])
    assert 0.01 < error(ours[2], theirs[2]) < 0.15
    assert experts_of(model).mxfp8_options.backend == "reference"


def test_what_convert_cannot_honor_is_refused():
    with pytest.raises(ValueError, match="is excluded, but the model runs it in MXFP8 already"):
        convert(build("mixtral"), exclude=["layers.0"])
    with pytest.raises(ValueError, match="converted already"):
        convert(convert(build("mixtral")))
    with pytest.raises(ValueError, match="frozen is True, but must be 'bf16' or 'mxfp8'"):
        convert(build("mixtral"), frozen=True)
    with pytest.raises(ValueError, match="Add the adapters first"):
        convert(build("mixtral"), frozen="mxfp8")
    model = build("llama4_text", "eager")
    for module in model.modules():
        module.forward = module.forward  # what accelerate's hooks and parallel plans do
    with pytest.raises(ValueError, match="Llama 4's own MoE layer, but this one has another"):
        convert(model)
    with pytest.raises(ValueError, match=r"q_proj: MXFP8 replaces a linear's forward pass"):
        convert(model, experts=False, **EVERYTHING)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_the_experts_compile_whole(name, device):
    experts = experts_of(convert(build(name))).to(device)
    routed = torch.randn(32, 64, device=device), *torch.rand(32, 4, device=device).topk(2)[::-1]
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*routed), experts(*routed))
    with torch.no_grad():
        one = [x[:1] for x in routed]
        assert torch.equal(compiled(*one), experts(*one))


class Casts(TorchDispatchMode):
    """The number of experts in each cast of a weight."""

    def __init__(self):
        super().__init__()
        self.counts = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name() == "titan_mxfp8::cast_weight":
            self.counts.append(len(args[0]))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("name", "frozen"), [("mixtral", "mxfp8"), ("gpt_oss", "bf16"), ("llama4_text", "bf16")]
)
def test_generate_casts_only_the_chosen_experts(name, frozen, device):
    model = build(name, "eager", num_local_experts=16).requires_grad_(False).to(device)
    convert(model, frozen=frozen).eval()
    with Casts() as casts:
        options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
        model.generate(tokens_on(device)[:1, :8], **options)
    assert casts.counts == [16] * 2 + [2] * 4

    experts = experts_of(model)
    routed = torch.randn(3, 64, device=device), *torch.rand(3, 16, device=device).topk(2)[::-1]
    for _ in range(2 if device.type == "cpu" else 20):  # on a GPU, the last are replayed
        with torch.inference_mode():
            decoded = experts(*routed)
        torch.testing.assert_close(decoded, experts(*routed))  # biases add up in another order
        for parameter in experts.parameters():
            # Through `.data` no version changes. A stored weight can only be loaded.
            target = parameter if frozen == "mxfp8" else parameter.data
            target.copy_(torch.randn_like(parameter) / 8)


def test_trainer_with_checkpointing_saves_a_model_that_needs_no_plugin(tmp_path):
    model = convert(build("qwen3_moe", "eager"), **EVERYTHING)
    expected, before = grads_of(copy.deepcopy(model)), loss_of(model)
    arguments = TrainingArguments(
        tmp_path, max_steps=8, learning_rate=1e-2, gradient_checkpointing=True, use_cpu=True
    )
    model.gradient_checkpointing_enable()
    assert_same(grads_of(model.train()).values(), expected.values())
    data = [{"input_ids": row, "labels": row} for row in tokens_on()]
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train()
    trainer.save_model()
    assert loss_of(model) < 0.6 * before

    assert "mxfp8" not in (tmp_path / "config.json").read_text()
    stock = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert stock.config._experts_implementation == "grouped_mm"
    assert_same(stock.state_dict().values(), model.state_dict().values())
    assert loss_of(stock).item() == pytest.approx(loss_of(model).item(), rel=0.03)
