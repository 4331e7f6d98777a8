"""Whole steps of a Transformers Qwen3-MoE model: fine-tuning, LoRA and `generate`."""

import gc
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from titan_mxfp8 import convert
from titan_mxfp8.hosts.transformers import lora, router

from .section import OURS, Row, Settings, Shape, Step, race, relative_error
from .timing import medians
from .training import compile_backend

Arms = Mapping[str, Callable[[], Step]]
Error = Callable[[Any], float]
PEER = "grouped_mm"
# Qwen3-30B's. The vocabulary is cut with the layers, so the head keeps its share of a step.
LAYERS, WORDS, HEAD = 48, 151936, 128
SEQUENCE, PROMPT, RANK = 4096, 16, 16


def _converted(model: Any, options: dict[str, Any]) -> Any:
    """The peer has no options, or gets all that `convert` does outside MXFP8."""
    if options == {"experts": False}:
        lora.fuse_linears(model.modules())
        for module in model.modules():
            router.fuse(module, "auto")
    elif options:
        convert(model, **options)
    return model


class _Models:
    """Builds one model again for each arm, so that no arm's memory counts for another."""

    def __init__(self, settings: Settings, shape: Shape) -> None:
        self.device, self.shape, on_gpu = settings.device, shape, settings.device.type == "cuda"
        # Frozen experts need no optimizer state, so more layers fit.
        self.layers, self.frozen_layers, self.new_tokens = (6, 24, 16) if on_gpu else (1, 1, 2)
        length = min(shape.tokens, SEQUENCE)
        self.tokens = torch.randint(WORDS // LAYERS, (shape.tokens // length, length))
        self.tokens = self.tokens.to(self.device)

    def build(self, layers: int) -> Any:
        gc.collect()
        heads = max(2 * self.shape.dim // HEAD, 1)
        config = AutoConfig.for_model(
            "qwen3_moe",
            vocab_size=-(-WORDS * layers // LAYERS // 128) * 128,
            num_hidden_layers=layers,
            hidden_size=self.shape.dim,
            head_dim=HEAD,
            num_attention_heads=heads,
            num_key_value_heads=heads // 8 if heads % 8 == 0 else heads,
            moe_intermediate_size=self.shape.hidden,
            num_experts=self.shape.experts,
            num_experts_per_tok=self.shape.top_k,
            norm_topk_prob=True,
        )
        torch.manual_seed(0)
        with self.device:
            options = {"dtype": torch.bfloat16, "experts_implementation": PEER}
            model = AutoModelForCausalLM.from_config(config, **options)
        # With small embeddings, attention makes all tokens alike, and they choose the same experts.
        model.get_input_embeddings().weight.data.normal_()
        return model

    def _training(self, model: Any, tokens: Tensor) -> Step:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=0.0, fused=True)  # so the routing stays
        model.train()

        def step() -> list[Tensor]:
            out = model(tokens, labels=tokens, use_cache=False)
            loss, logits = out.loss, out.logits[0, :256].detach().clone()
            del out
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return [logits, norm]

        return step

    def full(self, compiled: bool, **options: Any) -> Step:
        model = _converted(self.build(self.layers), options)
        for layer in model.model.layers if compiled else ():
            layer.compile(backend=compile_backend(self.device))
        return self._training(model, self.tokens)

    def lora(self, **options: Any) -> Step:
        from peft import LoraConfig, get_peft_model

        model = self.build(self.frozen_layers)
        model.gradient_checkpointing_enable()
        adapters = LoraConfig(
            r=RANK,
            target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
            target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        )
        with self.device:  # or they are drawn on the CPU, for seconds
            model = get_peft_model(model, adapters)
        # One sequence, which is what the whole model leaves room for on one card.
        return self._training(_converted(model, options), self.tokens[:1])

    def generate(self, **options: Any) -> Step:
        model = _converted(self.build(self.frozen_layers).eval().requires_grad_(False), options)

        def step() -> list[Tensor]:
            out = model.generate(
                self.tokens[:1, :PROMPT],
                max_new_tokens=self.new_tokens,
                do_sample=False,
                output_logits=True,
                return_dict_in_generate=True,
            )
            return [out.logits[0]]

        return step


def _peak(settings: Settings, step: Step, ms: float) -> Row:
    """Of all that is allocated: weights, optimizer state, gradients and activations."""
    if settings.device.type != "cuda":
        return {}
    torch.cuda.reset_peak_memory_stats()
    step()
    return {"peak MiB": torch.cuda.max_memory_allocated() / 2**20}


def _cases(models: _Models) -> dict[str, tuple[Callable[..., Step], dict[str, Any]]]:
    """What builds each step, and its arms beside ours and the peer."""
    linears = {"ours, linears": {"linears": True}}
    frozen = {"ours, frozen in MXFP8": {"frozen": "mxfp8"}}
    # The fused router and adapters on linears owe nothing to MXFP8, so a peer gets them too.
    fused = {f"{PEER}, fused": {"experts": False}}
    return {
        "full step": (partial(models.full, False), linears),
        "full step, compiled": (partial(models.full, True), linears),
        "LoRA step": (models.lora, frozen | fused),
        "generate": (models.generate, {}),
    }


def _alone(settings: Settings, case: str, arms: Arms, error: Error) -> Iterator[Row]:
    def clock(step: Step, *rest: Any) -> float:
        return medians([step], *rest)[0]

    return race(settings, case, arms, error, figures=partial(_peak, settings), clock=clock)


def _in_turns(settings: Settings, case: str, arms: Arms, error: Error) -> Iterator[Row]:
    """For arms that all wait for the host, and that fit in memory together."""
    built = {name: cache(build) for name, build in arms.items() if settings.runs(name)}

    @cache
    def times() -> dict[Step, float]:
        steps = [build() for build in built.values()]
        return dict(zip(steps, medians(steps, settings.device, settings.seconds), strict=True))

    return race(settings, case, built, error, clock=lambda step, *_: times()[step])


def run(settings: Settings, shape: Shape) -> Iterator[Row]:
    for case, (build, more) in _cases(_Models(settings, shape)).items():
        variants = {OURS: {"experts": True}, **more, PEER: {}}
        arms = {name: partial(build, **options) for name, options in variants.items()}
        error = partial(relative_error, expected=build()())
        yield from (_in_turns if case == "generate" else _alone)(settings, case, arms, error)
