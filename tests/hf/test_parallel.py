"""Transformers models on two ranks."""

import torch
import torch.distributed as dist
from peft import get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from tests.hf.models import COMMON, MODELS, build, experts_of, grads_of, tokens_on
from tests.hf.test_peft import FROZEN, draw_adapters, lora
from tests.oracle import assert_same, error
from tests.worlds import in_a_world
from titan_mxfp8 import convert
from titan_mxfp8.weights.gathered import GatheredWeight


def joined(grad):
    if not isinstance(grad, DTensor):
        return grad
    if not hasattr(grad.placements[0], "split_factor"):
        return grad.full_tensor()
    # Each rank has a part of gate and a part of up, which torch 2.11 cannot gather.
    halves = grad.to_local().unflatten(1, (2, -1))
    return DTensor.from_local(halves, grad.device_mesh, [Shard(2)]).full_tensor().flatten(1, 2)


def whole(grads):
    return list(map(joined, grads.values()))


def check_fsdp(make, gathered):
    model, mesh, seen = make(), init_device_mesh("cpu", (2,)), []
    layer = next(m for m in model.modules() if type(m).__name__.endswith("DecoderLayer"))
    fully_shard(layer, mesh=mesh)
    layer.register_forward_pre_hook(lambda m, _: seen.extend(map(type, m.parameters())))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        grads = whole(grads_of(fully_shard(model, mesh=mesh)))
    assert seen.count(GatheredWeight) == gathered
    assert_same(grads, grads_of(make()).values())
    return [t for t in saved if t.ndim == 3 and t.dtype == torch.float8_e4m3fn]


def check_fsdp_of_each_kind():
    casts = check_fsdp(lambda: build("qwen3_moe"), gathered=0)
    assert not casts  # none outlives resharding
    check_fsdp(lambda: convert(build("qwen3_moe"), linears=True), gathered=6)
    check_fsdp(lambda: convert(build("qwen3_moe", head_dim=256), linears=True), gathered=6)  # joint
    check_fsdp(lambda: convert(build("qwen3_moe"), all_gather="bf16"), gathered=0)
    check_fsdp(lambda: convert(build("gpt_oss")), gathered=2)
    check_fsdp(lambda: convert(build("llama4_text")), gathered=2)
    check_fsdp(lambda: convert(adapted()), gathered=2)


def adapted():
    return draw_adapters(get_peft_model(build("qwen3_moe", "eager"), lora()), 0.1)


def check_ddp_with_stored_weights():
    model = convert(adapted(), **FROZEN)
    expected = [grad.clone() for grad in grads_of(model).values()]
    assert_same(grads_of(torch.nn.parallel.DistributedDataParallel(model)).values(), expected)


def saved(model):
    model.save_pretrained(folder := model.config.model_type)
    dist.barrier()
    return folder


def check_own_parallelism(name, use_convert, **degrees):
    folder = saved(model := build(name, num_experts_per_tok=4, moe_intermediate_size=128))
    options = {"distributed_config": DistributedConfig(**degrees)}
    options["experts_implementation"] = "eager" if use_convert else "mxfp8"
    sharded = AutoModelForCausalLM.from_pretrained(folder, **options)
    sharded = convert(sharded) if use_convert else sharded
    assert isinstance(experts_of(sharded).down_proj, DTensor)
    assert max(map(error, whole(grads_of(sharded)), grads_of(model).values())) < 0.02
    return sharded


def check_multimodal_expert_parallelism():
    text = COMMON | MODELS["qwen3_moe"] | {"layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    torch.manual_seed(0)
    model = AutoModel.from_config(config, experts_implementation="mxfp8")
    sharded = AutoModel.from_pretrained(
        saved(model),
        distributed_config=DistributedConfig(tp_size=2, enable_expert_parallel=True),
        experts_implementation="mxfp8",
    )
    assert experts_of(sharded).down_proj.to_local().shape[0] == 2
    assert error(sharded(tokens_on())[0], model(tokens_on())[0]) < 1e-6


@in_a_world(2)
def test_each_parallelism_gives_the_gradients_of_one_rank():
    """In one world, since each would import Transformers again."""
    check_fsdp_of_each_kind()
    check_ddp_with_stored_weights()
    check_own_parallelism("qwen3_moe", True, tp_size=2, enable_expert_parallel=True)
    check_own_parallelism("gpt_oss", False, tp_size=2, enable_expert_parallel=True)
    check_own_parallelism("qwen3_moe", False, tp_size=2)
    layer = check_own_parallelism("qwen3_moe", True, fsdp_size=2).model.layers[0]
    layer.unshard()
    assert type(experts_of(layer).down_proj) is GatheredWeight
    check_multimodal_expert_parallelism()
