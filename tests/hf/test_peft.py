"""LoRA through PEFT, and frozen weights that are stored in MXFP8."""

import copy
import subprocess
import sys

import pytest
import torch
from peft import IA3Config, LoraConfig, OFTConfig, PeftModel, get_peft_model
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from tests.hf.models import build, experts_of, grads_of, loss_of, tokens_on
from tests.oracle import assert_same, error
from titan_mxfp8 import convert
from titan_mxfp8.nn.linear import MXFP8Linear
from titan_mxfp8.weights.frozen import FrozenWeight

FROZEN = {"frozen": "mxfp8", "linears": True, "small_linears": True}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def lora(linears=("q_proj", "o_proj"), experts=EXPERTS):
    return LoraConfig(r=4, lora_alpha=8, target_modules=linears, target_parameters=experts)


def draw_adapters(model, std):
    torch.manual_seed(2)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.copy_(torch.randn(parameter.shape) * std)
    return model


def wrapped_experts(model):
    return next(m for name, m in model.named_modules() if name.endswith(".experts"))


def routed(device, T=512):
    return torch.randn(T, 64, device=device), *torch.rand(T, 4, device=device).topk(2)[::-1]


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("trains_down", [False, True])
def test_one_adapter_gets_peft_s_own_gradients(name, trains_down, device):
    theirs = get_peft_model(build(name, "eager", num_experts_per_tok=4), lora([], EXPERTS[:1]))
    experts_of(theirs).down_proj.requires_grad_(trains_down)
    ours = convert(copy.deepcopy(draw_adapters(theirs, 0.1).to(device)))
    grads, expected = grads_of(ours, device), grads_of(theirs, device)
    assert list(grads) == list(expected) and len(grads) == 2 + trains_down
    assert 0.01 < max(map(error, grads.values(), expected.values())) < 0.15


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_two_adapters_get_peft_s_own_gradients(name, device):
    # With every expert chosen, no rounding changes a token's route.
    theirs = get_peft_model(build(name, "eager", num_experts_per_tok=4), lora())
    theirs.add_adapter("other", lora())
    theirs.base_model.set_adapter(["default", "other"])
    ours = convert(copy.deepcopy(draw_adapters(theirs, 0.1).to(device)))
    grads, expected = grads_of(ours, device), grads_of(theirs, device)
    assert list(grads) == list(expected) and len(grads) == 16
    assert 0.01 < max(map(error, grads.values(), expected.values())) < 0.15
    with ours.disable_adapter():
        base = build(name, num_experts_per_tok=4).to(device)
        assert loss_of(ours, device) == loss_of(base, device)


def adapted_linear(device, **options):
    """Ours in bf16, and PEFT's on the same weights."""
    stock = build("qwen3_moe", "eager", attention_bias=True).bfloat16()
    stock.model.layers[0].self_attn.q_proj.bias.data.normal_()
    config = LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj"], **options)
    stock = draw_adapters(get_peft_model(stock, config), 0.1).to(device)
    models = convert(copy.deepcopy(stock)), stock
    return [model.base_model.model.model.layers[0].self_attn.q_proj.train() for model in models]


class DropsColumns(torch.nn.Module):
    def forward(self, x):
        return x * (torch.arange(64, device=x.device) % 2)


@pytest.mark.parametrize("drops", [False, True])
def test_an_adapter_on_a_linear_is_one_node_with_peft_s_gradients(drops, device):
    x, grad = torch.randn(2, 3, 40, 64, device=device).bfloat16()

    def results(linear, dtype):
        if drops:
            linear.lora_dropout["default"] = DropsColumns()
        leaves = [
            x.to(dtype).requires_grad_(),
            *(p for p in linear.parameters() if p.requires_grad),
        ]
        out = linear(leaves[0]).mul_(2)
        return out, *torch.autograd.grad(out, leaves, grad.to(dtype))

    ours, theirs = adapted_linear(device)
    assert ours(x).grad_fn.name() == "_AdaptedBackward"
    pairs = results(ours, torch.bfloat16), results(theirs.double(), torch.float64)
    assert len(pairs[0]) == 4 and max(map(error, *pairs)) < 5e-3  # four roundings to bf16


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"use_dora": True}, lambda linear: None),
        ({"lora_bias": True}, lambda linear: None),
        ({"bias": "all"}, lambda linear: None),
        ({}, lambda linear: linear.merge()),
        ({}, lambda linear: linear.enable_adapters(False)),
        ({}, lambda linear: linear.base_layer.weight.requires_grad_()),
        ({}, lambda linear: linear.lora_A["default"].register_forward_hook(lambda m, x, y: -y)),
    ],
)
def test_every_other_case_on_a_linear_stays_peft_s(options, change):
    ours, theirs = adapted_linear("cpu", **options)
    change(ours), change(theirs)
    x = torch.randn(40, 64).bfloat16()
    assert torch.equal(ours(x), theirs(x))


@pytest.mark.parametrize("target", EXPERTS)
def test_a_small_adapter_moves_the_output_as_it_does_in_bf16(target, device):
    base = convert(build("qwen3_moe", "eager").requires_grad_(False).to(device), frozen="mxfp8")
    stock = build("qwen3_moe", "eager").to(device)
    with torch.no_grad():
        for ours, theirs in zip(base.parameters(), stock.parameters(), strict=True):
            theirs.copy_(ours)
    inputs = routed(device)

    def movement(model):
        before = experts_of(model)(*inputs)
        # It changes a weight by 1% of its size, and MXFP8's steps are 6 to 12%.
        model = draw_adapters(get_peft_model(model, lora([], [target])), 0.016)
        return (wrapped_experts(model)(*inputs) - before).flatten()

    ours, theirs = movement(base), movement(stock)
    assert (ours @ theirs / (theirs @ theirs)).item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_stored_weights_take_a_byte_and_change_no_bit(name, device):
    model = draw_adapters(get_peft_model(build(name, "eager").bfloat16(), lora()), 0.1)
    cast = convert(copy.deepcopy(model).to(device), **FROZEN | {"frozen": "bf16"})
    stored = copy.deepcopy(convert(model, **FROZEN)).to(device)
    linears = [n for n, m in stored.named_modules() if type(m) is MXFP8Linear]
    assert len(linears) == 4 and not any("lora" in n for n in linears)
    weight = experts_of(stored).gate_up_proj
    assert weight.tile_values.nbytes + weight.tile_scales.nbytes == weight.numel() * (1 + 1 / 1024)
    assert_same(grads_of(stored, device).values(), grads_of(cast, device).values())

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss_of(cast, device)
    own = {p.data_ptr() for p in cast.parameters()}
    large = [t for t in saved if t.ndim == 3 and t.shape[0] == 4 and min(t.shape[1:]) > 32]
    assert len(large) == 2 and all(t.data_ptr() in own for t in large)


def test_a_stored_weight_is_loaded_and_saved_but_never_changed(tmp_path):
    model = convert(build("qwen3_moe", "eager").requires_grad_(False), **FROZEN)
    other = build("qwen3_moe", "eager", seed=1).requires_grad_(False)
    model.load_state_dict(other.state_dict())
    assert loss_of(model) == loss_of(convert(other, **FROZEN))

    moved = experts_of(copy.deepcopy(model).to("meta", torch.bfloat16)).down_proj
    assert moved.dtype == torch.bfloat16 and moved.tile_values.is_meta

    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    assert loss_of(convert(loaded, **FROZEN)) == loss_of(model)

    for config in (lora(experts=None), lora(linears=[])):
        with pytest.raises(RuntimeError, match="merge an adapter into it, leave out frozen"):
            get_peft_model(copy.deepcopy(model), config).merge_and_unload()
    parametrize.register_parametrization(experts_of(model), "down_proj", torch.nn.Identity())
    with pytest.raises(ValueError, match="would be rounded away"):
        loss_of(model)


@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
def test_a_refused_merge_changes_nothing(merge):
    model = draw_adapters(get_peft_model(build("qwen3_moe", "eager"), lora()), 0.1)
    before = copy.deepcopy(convert(model, frozen="mxfp8").state_dict())
    with pytest.raises(RuntimeError, match="would round a change away"):
        getattr(model, merge)()
    assert list(model.state_dict()) == list(before)
    assert all(map(torch.equal, model.state_dict().values(), before.values()))


def test_adapters_beside_stored_weights_merge():
    model = draw_adapters(get_peft_model(build("qwen3_moe", "eager"), lora(experts=None)), 0.1)
    before = loss_of(convert(model, frozen="mxfp8")).item()
    assert loss_of(model.merge_and_unload()).item() == pytest.approx(before, rel=1e-3)


def test_a_stored_weight_is_moved_and_saved_in_inference_mode_and_shared(tmp_path):
    model = convert(build("qwen3_moe", "eager").requires_grad_(False), frozen="mxfp8")
    expected = experts_of(model).down_proj.dequantize()
    with torch.inference_mode():
        model.to("cpu").save_pretrained(tmp_path)
    saved = experts_of(AutoModelForCausalLM.from_pretrained(tmp_path)).down_proj
    weight = experts_of(model.share_memory()).down_proj
    assert weight.is_shared() and weight.tile_scales.is_shared()
    assert_same([saved, weight.dequantize()], [expected] * 2)


def test_a_second_conversion_stores_what_the_first_converted():
    model = convert(get_peft_model(convert(build("qwen3_moe", "eager")), lora()), **FROZEN)
    assert isinstance(experts_of(model).down_proj, FrozenWeight)


def test_a_bias_beside_stored_weights_takes_an_adapter():
    model = get_peft_model(build("gpt_oss", "eager"), lora([], ["experts.down_proj_bias"]))
    cast, stored = convert(copy.deepcopy(draw_adapters(model, 0.1))), convert(model, frozen="mxfp8")
    assert loss_of(stored) == loss_of(cast)


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4_text"])
@pytest.mark.parametrize("trains", [False, True])
def test_experts_that_peft_has_copied_are_converted(name, trains):
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["experts"])
    model = get_peft_model(build(name, "eager"), config)
    if not trains:
        model.requires_grad_(False)
    assert loss_of(convert(model, frozen="mxfp8")) == loss_of(build(name))
    assert isinstance(experts_of(model).down_proj, FrozenWeight) != trains


@pytest.mark.parametrize(("name", "converts"), [("qwen3_moe", False), ("llama4_text", True)])
def test_a_pickled_model_computes_the_same_in_a_new_process(name, converts, tmp_path):
    model = convert(build(name, "eager")) if converts else build(name)
    model = draw_adapters(get_peft_model(model, lora([])), 0.016)
    torch.save((model, tokens_on()), tmp_path / "model")
    code = (
        "import torch; m, x = torch.load('model', weights_only=False); torch.save(m(x)[0], 'out')"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "out"), model(tokens_on())[0])


ONE = {"target_modules": ["v_proj"]}


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(r=4, use_dora=True, **ONE),
        LoraConfig(r=4, init_lora_weights="pissa", **ONE),
        IA3Config(feedforward_modules=[], **ONE),
        OFTConfig(oft_block_size=8, **ONE),
    ],
    ids=["DoRA", "PiSSA", "IA3", "OFT"],
)
@pytest.mark.parametrize("safe_merge", [False, True])
def test_no_kind_of_adapter_changes_a_stored_weight(config, safe_merge):
    model = convert(build("qwen3_moe", "eager").requires_grad_(False), **FROZEN)
    with pytest.raises(RuntimeError, match="would round a change away"):
        get_peft_model(model, config).merge_and_unload(safe_merge=safe_merge)


def test_a_stored_weight_refuses_writes_and_is_saved_as_a_plain_one(tmp_path):
    model = convert(build("qwen3_moe", "eager").requires_grad_(False), **FROZEN)
    weight = experts_of(model).down_proj
    for write in (lambda: weight.data.__setitem__(0, 0), lambda: torch.mul(weight, 0, out=weight)):
        with pytest.raises(RuntimeError, match="would round a change away"):
            write()
    torch.save(model.state_dict(), tmp_path / "state")
    stock = build("qwen3_moe", "eager", seed=1)
    stock.load_state_dict(torch.load(tmp_path / "state"))
    assert torch.equal(experts_of(stock).down_proj, weight.dequantize())


def test_adapters_train_in_trainer_and_load_into_a_stock_model(tmp_path):
    model = convert(get_peft_model(build("qwen3_moe", "eager"), lora()), **FROZEN)
    before = loss_of(model)
    arguments = TrainingArguments(
        tmp_path, max_steps=12, learning_rate=3e-2, gradient_checkpointing=True, use_cpu=True
    )
    data = [{"input_ids": row, "labels": row} for row in tokens_on()]
    Trainer(model, arguments, train_dataset=data).train()
    assert loss_of(model) < 0.75 * before
    stock = PeftModel.from_pretrained(build("qwen3_moe", "eager"), tmp_path / "checkpoint-12")
    assert loss_of(stock).item() == pytest.approx(loss_of(model).item(), rel=0.03)

    inputs = routed("cpu", T=1)
    with torch.no_grad():
        decoded = wrapped_experts(model)(*inputs)
    assert torch.equal(decoded, wrapped_experts(model)(*inputs))
