"""The module that `[job] custom_config_module` names. Importing it plugs us into TorchTitan."""

from dataclasses import dataclass

from titan_mxfp8.titan.setup import register


@dataclass
class JobConfig:
    pass


register()
