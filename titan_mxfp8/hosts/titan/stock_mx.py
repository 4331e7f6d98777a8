"""Serves configs that were written for TorchTitan's own MX converters."""

from dataclasses import replace

from torch import nn
from torchtitan.components.quantization.utils import module_filter_fn
from torchtitan.models.moe import MoE
from torchtitan.tools.logging import logger

from titan_mxfp8.hosts.titan.converter import MXFP8Converter

EXPERTS, LINEARS = NAMES = ("quantize.grouped_mm.mx", "quantize.linear.mx")
MXFP8_CONVERTERS = ("mxfp8", *NAMES)


class StockMXConverter(MXFP8Converter):
    """Stands in for both. Their lists match any part of a name, where ours match dotted parts."""

    def convert(self, model: nn.Module) -> None:
        converters = self.job_config.model.converters
        names = [name for name in NAMES if name in converters]
        if "mxfp8" in converters:
            raise ValueError(f'model.converters has both "mxfp8" and "{names[0]}". Keep one.')
        if getattr(model, "_stock_mx_done", False):
            return  # the first of the two has done the work of both

        kept_experts = self._kept_experts(model) if EXPERTS in names else []
        kept_linears = self._kept_linears(model) if LINEARS in names else []
        self.config = replace(
            self.config,
            experts=EXPERTS in names,
            linears=LINEARS in names,
            exclude=[*self.config.exclude, *kept_experts, *kept_linears],
        )
        logger.info(f"titan_mxfp8 stands in for {' and '.join(names)}, with the same FQN lists")
        super().convert(model)
        model._stock_mx_done = True  # type: ignore[assignment]

    def _kept_experts(self, model: nn.Module) -> list[str]:
        fqns = self.job_config.quantize.grouped_mm.mx.fqns
        targets = fqns.split(",") if isinstance(fqns, str) else fqns
        experts = [f"{name}.experts" for name, m in model.named_modules() if isinstance(m, MoE)]
        kept = [name for name in experts if not any(target in name for target in targets)]
        if kept == experts and LINEARS not in self.job_config.model.converters:
            raise ValueError(f'{EXPERTS}.fqns = {fqns} matches no routed experts. Use ["experts"].')
        return kept

    def _kept_linears(self, model: nn.Module) -> list[str]:
        options = self.job_config.quantize.linear.mx
        if not options.recipe_name.startswith("mxfp8"):
            raise ValueError(
                f'{LINEARS}.recipe_name is "{options.recipe_name}", but only MXFP8 is served. '
                'Use "mxfp8_cublas".'
            )
        return [
            name
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear)
            and not module_filter_fn(module, name, options.filter_fqns)
        ]
