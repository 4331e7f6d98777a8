"""Turns a checkpoint on disk into a Transformers folder, a shard at a time."""

import json
import re
import shutil
import warnings
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor, nn
from torchtitan.components.optimizer import build_optimizers
from torchtitan.config import JobConfig
from torchtitan.protocols.train_spec import get_train_spec

from titan_mxfp8.backends import reference
from titan_mxfp8.errors import UsageError
from titan_mxfp8.hosts.titan.data import build_tokenizer
from titan_mxfp8.hosts.titan.hf import tokenizer
from titan_mxfp8.hosts.titan.hf.adapters import ADAPTERS, EXPERT_BIAS, HF_EXPERT_BIAS, State
from titan_mxfp8.hosts.titan.hf.architecture import describe
from titan_mxfp8.hosts.titan.model_args import flavor_of

SHARD_BYTES = 4 * 10**9
LOSES_THE_BIAS = (
    "Transformers' form of this model has no expert bias, and would route tokens otherwise without "
    'it. Train with model_args.moe_args.load_balance_coeff = "None"'
)


def skeleton(config: JobConfig) -> nn.Module:
    """The job's whole model, unconverted and with no storage."""
    args = flavor_of(config)
    if hasattr(args, "moe_args"):
        args.moe_args.use_grouped_mm = False  # or TorchTitan warns of it on a CPU
    args.update_from_config(config)
    args.moe_impl = "standard"  # DeepEP's layer has the same weights, and needs a GPU
    with torch.device("meta"):
        return get_train_spec(config.model.name).model_cls(args)


class Export:
    """The files for a job's model. It refuses a model that Transformers would compute otherwise.

    `converted` names the weights to store as the MXFP8 values that the GEMMs use.
    """

    def __init__(
        self, config: JobConfig, dtype: torch.dtype, converted: Collection[str] = ()
    ) -> None:
        name, model = config.model.name, skeleton(config)
        self.description = describe(name, model, flavor_of(config).max_seq_len)
        self.adapter = ADAPTERS[name](model.model_args, None)
        self.tokenizer = build_tokenizer(config)
        self.dtype, self.converted = dtype, set(converted)
        self.weights = {
            key: weight.to(torch.float32 if key.endswith(EXPERT_BIAS) else dtype)
            for key, weight in model.state_dict().items()
        }
        names = self.adapter.to_hf(self.weights)
        has_bias = any(key.endswith(HF_EXPERT_BIAS) for key in names)
        self.dropped = [key for key in self.weights if key.endswith(EXPERT_BIAS) and not has_bias]
        # TorchTitan's plain optimizers never move the bias from zero.
        balances = get_train_spec(name).build_optimizers_fn is not build_optimizers
        self.would_lose_the_bias = bool(self.dropped) and balances
        # Transformers reads FP8 only for a module's own `.weight`, and ignores other scales.
        ours = self.adapter.to_hf({key: self.weights[key] for key in self.converted})
        self.in_fp8 = {key for key in ours if key.endswith(".weight")}
        self.shards = _shards(self.weights)

    def check(self, checkpoint: Path) -> None:
        """Refuse a checkpoint of another model, or one with weights that the folder would lose."""
        saved: State = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
        parts = {key.partition(".")[0] for key in self.weights}  # and not the optimizer, say
        theirs = {k: list(v.size) for k, v in saved.items() if k.partition(".")[0] in parts}
        ours = {key: list(weight.shape) for key, weight in self.weights.items()}
        for key in sorted(theirs | ours):
            if theirs.get(key) != ours.get(key):
                raise UsageError(
                    f"{key} is {theirs.get(key, 'absent')} in {checkpoint}, but "
                    f"{ours.get(key, 'absent')} in the model. Give the model.flavor and "
                    "[model_args] that it was trained with."
                )
        if any(bias.any() for bias in self._read(checkpoint, self.dropped).values()):
            raise UsageError(f"{checkpoint} has a trained expert_bias. {LOSES_THE_BIAS}.")
        if self.description["tie_word_embeddings"]:
            tied = self._read(checkpoint, ["tok_embeddings.weight", "output.weight"])
            self.description["tie_word_embeddings"] = torch.equal(*tied.values())
            self.adapter.model_args.enable_weight_tying = self.description["tie_word_embeddings"]

    def write_shard(self, checkpoint: Path, name: str, folder: Path) -> None:
        state = self._read(checkpoint, self.shards[name])
        for weight in (state[key] for key in self.converted & state.keys()):
            for matrix in weight.view(-1, 1, *weight.shape[-2:]):  # an expert at a time
                matrix.copy_(reference.dequantize(reference.quantize_weight(matrix)))
        tensors = {key: value.contiguous() for key, value in self.adapter.to_hf(state).items()}
        for key in self.in_fp8 & tensors.keys():
            # Exact: a block of 1x32 needs no larger a scale than the tile that it lies in.
            cast = reference.quantize(tensors[key])
            tensors[key] = cast.values
            tensors[f"{key}_scale_inv"] = cast.scales.view(torch.float8_e8m0fnu)
        save_file(tensors, folder / name, {"format": "pt"})
        shutil.copymode(checkpoint / ".metadata", folder / name)  # safetensors makes it private

    def finish(self, folder: Path) -> None:
        """Write the rest. Nothing loads the folder before it has the index and config.json."""
        tokenizer.save(self.tokenizer, folder)
        files = {
            key: name
            for name, keys in self.shards.items()
            for key in self.adapter.to_hf({key: self.weights[key] for key in keys})
        }
        files |= {f"{key}_scale_inv": files[key] for key in self.in_fp8}
        size = sum((folder / name).stat().st_size for name in self.shards)
        index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(files.items()))}
        for name, record in (("model.safetensors.index", index), ("config", self._config())):
            (folder / f"{name}.json").write_text(json.dumps(record, indent=2) + "\n")

    def _config(self) -> dict[str, Any]:
        config = self.description | {
            "dtype": str(self.dtype).removeprefix("torch."),
            "bos_token_id": getattr(self.tokenizer, "bos_id", None),
            "eos_token_id": self.tokenizer.eos_id,
        }
        if self.in_fp8:
            kept = {
                re.sub(r"(?<=\.experts)\..*|\.weight$", "", key)
                for key, weight in self.adapter.to_hf(self.weights).items()
                if weight.ndim > 1 and key not in self.in_fp8
            }
            config["quantization_config"] = {
                "quant_method": "mxfp8",
                "activation_scheme": "dynamic",
                "weight_block_size": [1, 32],
                "scale_fmt": "ue8m0",
                "modules_to_not_convert": sorted(kept | {"lm_head"}),
            }
        return config

    def _read(self, checkpoint: Path, keys: list[str]) -> State:
        state = {key: torch.empty_like(self.weights[key], device="cpu") for key in keys}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(state, checkpoint_id=checkpoint, no_dist=True)
        return state


def _shards(weights: dict[str, Tensor]) -> dict[str, list[str]]:
    """The weights of each file. An adapter needs a layer's w1 and w3 together, and its router."""
    groups = defaultdict(list)
    for key in weights:
        groups[*key.split(".")[:2], key.endswith(("experts.w1", "experts.w3"))].append(key)
    shards: list[list[str]] = []
    for keys in groups.values():
        if shards and sum(weights[key].nbytes for key in shards[-1] + keys) <= SHARD_BYTES:
            shards[-1] += keys
        else:
            shards.append(keys)
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}
