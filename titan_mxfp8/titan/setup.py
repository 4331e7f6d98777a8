"""Adds our flavors, datasets, tokenizer and CPU support to TorchTitan."""

import functools
import logging
from dataclasses import replace

import torch
from torch import nn
from torch.utils.checkpoint import SAC_IGNORED_OPS
from torchtitan.models.moe.moe import TokenChoiceTopKRouter
from torchtitan.protocols import model_converter
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec
from torchtitan.tools.logging import logger

from titan_mxfp8.titan import cpu, data, stock_mx
from titan_mxfp8.titan.flavors import FLAVORS
from titan_mxfp8.titan.validation import Validator

# The byte tokenizer needs no folder, and our launcher does not sleep.
_MISLEADING = (f"path {data.BYTES} does not exist", f"path: {data.BYTES}/", "Sleeping 2 seconds")
_init_router_weight = TokenChoiceTopKRouter.init_weights


@functools.cache
def register() -> None:
    """Extend TorchTitan's text models, under their own names. Later calls do nothing."""
    for name, flavors in FLAVORS.items():
        stock = get_train_spec(name)
        extended = replace(
            stock,
            model_args={**stock.model_args, **flavors},
            build_tokenizer_fn=data.build_tokenizer,
            build_dataloader_fn=data.build_dataloader,
            build_validator_fn=Validator,
        )
        register_train_spec(name, extended)
    # TorchTitan's own MX converters refuse Hopper, and do not import beside our torchao.
    for name in stock_mx.NAMES:
        model_converter._registry_model_converter_cls[name] = stock_mx.StockMXConverter
    TokenChoiceTopKRouter.init_weights = _init_router
    # From torch 2.13, FSDP's profiler ranges upset op-level checkpointing under expert parallelism.
    SAC_IGNORED_OPS.add(torch.ops.profiler._record_function_enter_new.default)
    SAC_IGNORED_OPS.add(torch.ops.profiler._record_function_exit._RecordFunction)
    logger.addFilter(_is_relevant)
    if not torch.accelerator.is_available():
        cpu.enable()


def _init_router(router: TokenChoiceTopKRouter, init_std: float) -> None:
    _init_router_weight(router, init_std)
    if router.gate.bias is not None:  # gpt_oss has one, and TorchTitan leaves it uninitialized
        nn.init.zeros_(router.gate.bias)


def _is_relevant(record: logging.LogRecord) -> bool:
    return not any(text in str(record.msg) for text in _MISLEADING)
