"""What `convert` joins around the experts: the router's kernels, and q, k and v."""

import copy
import pickle
from importlib import import_module

import pytest
import torch
from transformers import AutoConfig

from tests.hf.models import build, grads_of, loss_of, tokens_on
from tests.oracle import assert_same, error
from titan_mxfp8 import convert
from titan_mxfp8.hosts.transformers import router
from titan_mxfp8.nn.linear import MXFP8Linear

LINEARS = {"linears": True, "small_linears": True}


@pytest.mark.parametrize(
    ("family", "kind", "options", "is_fused"),
    [
        ("qwen3_moe", "Qwen3MoeTopKRouter", {"norm_topk_prob": True}, True),
        ("olmoe", "OlmoeTopKRouter", {"norm_topk_prob": False}, True),
        ("qwen3_5_moe", "Qwen3_5MoeTopKRouter", {}, True),
        ("mixtral", "MixtralTopKRouter", {}, False),  # its scores are fp32
        ("gpt_oss", "GptOssTopKRouter", {}, False),
        ("deepseek_v3", "DeepseekV3TopkRouter", {}, False),
    ],
)
def test_a_router_keeps_its_results(family, kind, options, is_fused, device):
    config = AutoConfig.for_model(family, **options).get_text_config()
    config.hidden_size = 32
    stock = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), kind)(config)
    stock.weight.data.normal_(std=0.3)
    ours, state = copy.deepcopy(stock.to(device)), torch.get_rng_state()
    router.fuse(ours, "auto")
    assert hasattr(ours, "mxfp8_route") == is_fused and torch.equal(state, torch.get_rng_state())
    x, results = torch.randn(50, 32, device=device), []
    for module in (pickle.loads(pickle.dumps(ours)), stock):
        logits, scores, ids = module(x)
        (scores.square().sum() + logits.sin().mean()).backward()
        results.append([logits, scores, ids, module.weight.grad])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_the_auxiliary_loss_still_sees_the_logits_and_exclude_keeps_a_router():
    stock = build("qwen3_moe", "eager")
    ours, kept = convert(copy.deepcopy(stock)), convert(copy.deepcopy(stock), exclude=["gate"])
    assert [hasattr(m.model.layers[0].mlp.gate, "mxfp8_route") for m in (ours, kept)] == [1, 0]
    losses = [m(tokens_on(), output_router_logits=True).aux_loss for m in (ours, stock)]
    assert losses[0] == losses[1]


def test_a_router_follows_a_later_change_of_its_normalization():
    gate = convert(build("qwen3_moe", "eager", norm_topk_prob=False)).model.layers[0].mlp.gate
    gate.norm_topk_prob = True
    torch.testing.assert_close(gate(torch.randn(9, 64))[1].sum(1), torch.ones(9))


def wide(device="cpu"):
    options = {"head_dim": 256, "attention_bias": True, "num_experts_per_tok": 4}
    return build("qwen3_moe", "eager", **options).to(device)


def attention_of(model):
    return model.model.layers[0].self_attn


def test_q_k_and_v_are_one_node_with_transformers_own_gradients(device):
    def note(linear, x, out):
        """The node before the view and the bias."""
        nodes.append(out.grad_fn.next_functions[0][0].next_functions[0][0])

    stock, nodes = wide(device), []
    ours = convert(copy.deepcopy(stock), **LINEARS)
    for name in ("q_proj", "k_proj", "v_proj"):
        getattr(attention_of(ours), name).register_forward_hook(note)
    grads, expected = grads_of(ours, device), grads_of(stock, device)
    assert len(set(nodes)) == 1 and type(nodes[0]).__name__ == "_JointBackward"
    assert list(grads) == list(expected)
    assert 0.01 < max(map(error, grads.values(), expected.values())) < 0.2


def test_they_compile_whole_in_a_checkpoint(device):
    model = convert(wide(device), **LINEARS)
    expected = grads_of(model, device)

    def project(x):
        x, own = x + 1, attention_of(model)
        return own.q_proj(x) * own.k_proj(x) + own.v_proj(x)

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(project, x, use_reentrant=False)

    x = torch.randn(40, 64, device=device, requires_grad=True)
    compiled = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
    assert_same(*(torch.autograd.grad(f(x).sum(), x) for f in (compiled, project)))
    model.gradient_checkpointing_enable()
    assert_same(grads_of(model.train(), device).values(), expected.values())


@torch.no_grad()
def test_k_computes_for_itself_unless_q_has_just_seen_its_input():
    own, x = attention_of(convert(wide(), **LINEARS)), torch.randn(8, 64)
    own.q_proj(x)
    assert torch.equal(own.k_proj(x.mul_(2)), MXFP8Linear.forward(own.k_proj, x))
    own.k_proj.register_forward_pre_hook(lambda k, _: k.weight.neg_() is None or None)
    own.q_proj(x)
    assert torch.equal(own.k_proj(x), MXFP8Linear.forward(own.k_proj, x))


def test_a_copy_of_q_alone_can_move():
    q = copy.deepcopy(attention_of(convert(wide(), **LINEARS)).q_proj).to("meta")
    assert q(torch.empty(3, q.in_features, device="meta")).shape == (3, q.out_features)


def test_an_excluded_one_leaves_the_others_apart():
    model = convert(wide(), exclude=["v_proj"], **LINEARS)
    kinds = [type(getattr(attention_of(model), f"{name}_proj")) for name in "qkv"]
    assert kinds == [MXFP8Linear, MXFP8Linear, torch.nn.Linear] and loss_of(model).isfinite()
