"""A weight that is not trained, stored as its tiles alone: a byte for each value."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..backends import reference, select
from ..formats import Tiles
from .gathered import GatheredWeight

aten = torch.ops.aten


def stored_in_mxfp8(weight: Tensor, backend: str) -> nn.Parameter:
    """The tiles are those that a layer would cast at each call, so its results keep their bits."""
    return nn.Parameter(FrozenWeight(*_tiles(weight, backend), weight.dtype), requires_grad=False)


def _tiles(weight: Tensor, backend: str) -> Tiles:
    stack = weight.detach().reshape(-1, *weight.shape[-2:])
    values, scales = select(weight.device, backend).quantize_weight(stack)
    return Tiles(values, scales) if weight.ndim == 3 else Tiles(values[0], scales[0])


def _plain(x: Any) -> Any:
    if isinstance(x, FrozenWeight):
        return x.dequantize()
    return type(x)(map(_plain, x)) if type(x) in (list, tuple) else x


def refuse_change(how: object) -> NoReturn:
    raise RuntimeError(
        f"a weight that is stored in MXFP8 would round a change away, but {how} was called on one. "
        'To train it or merge an adapter into it, leave out frozen="mxfp8".'
    )


class FrozenWeight(GatheredWeight):
    """MXFP8 layers read its tiles. It can be moved, and other code reads what they stand for."""

    is_loadable = True

    def dequantize(self) -> Tensor:
        return reference.dequantize(Tiles(self.tile_values, self.tile_scales), self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FrozenWeight(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    @property
    def data(self) -> Tensor:
        """PEFT merges with `.data.copy_`, where a checkpoint is loaded with `.copy_`."""
        alias: Any = self.detach()
        alias.is_loadable = False
        return alias

    @data.setter
    def data(self, _: Tensor) -> None:
        refuse_change("`.data =`")

    def __setitem__(self, *_: Any) -> None:
        refuse_change("`[...] =`")

    def share_memory_(self) -> "FrozenWeight":
        self.tile_values.share_memory_(), self.tile_scales.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.tile_values.is_shared()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.save` writes what any program can load."""
        plain = self.dequantize()
        plain = nn.Parameter(plain, False) if isinstance(self, nn.Parameter) else plain
        return plain.__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any, kwargs: Any = None) -> Tensor:  # type: ignore[override]
        op, weight, kwargs = func.overloadpacket, args[0], kwargs or {}
        if isinstance(weight, cls):
            tiles = weight.tile_values, weight.tile_scales
            if op in (aten.detach, aten.alias):
                with torch.inference_mode(weight.is_inference()):  # a view is of its base's kind
                    return cls(*tiles, weight.dtype)
            if op is aten.to:  # which arrives whole only in inference mode
                return func.decompose(*args, **kwargs)
            if op in (aten.clone, aten._to_copy):
                values, scales = (t.to(kwargs.get("device") or t.device, copy=True) for t in tiles)
                return cls(values, scales, kwargs.get("dtype") or weight.dtype)
            if op is aten.copy_ and weight.is_loadable:  # DDP also starts so
                source = _plain(args[1]).to(weight.device, weight.dtype).expand(weight.shape)
                for own, new in zip(tiles, _tiles(source, "reference"), strict=True):
                    own.copy_(new)
                return weight
        written = weight if op.__name__.endswith("_") else kwargs.get("out")
        if any(isinstance(x, cls) for x in (written if isinstance(written, list) else [written])):
            refuse_change(func)
        return func(*_plain(args), **kwargs)
