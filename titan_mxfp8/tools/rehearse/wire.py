"""The model of the wire: what a collective sends on each link, and how long it holds the GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

KINDS = ("all_to_all", "all_gather", "reduce_scatter")
LINKS = ("nvlink", "network")
SMS = 16  # that a collective's kernel holds
LATENCY = {"nvlink": 10e-6, "network": 30e-6}  # seconds for a collective that uses the link

Load = dict[str, float]  # the bytes that this rank sends, by link


class Wire(NamedTuple):
    gpus_per_node: int = 8
    nvlink: float = 350  # GB/s, each way, for each GPU
    network: float = 45
    takes_time: bool = True

    def _is_near(self, rank: int, other: int) -> bool:
        return rank // self.gpus_per_node == other // self.gpus_per_node

    def direct(self, rank: int, ranks: Sequence[int], sizes: Sequence[int]) -> Load:
        """`sizes` goes to `ranks`, each by the shortest way."""
        load = dict.fromkeys(LINKS, 0.0)
        for other, size in zip(ranks, sizes, strict=True):
            load["nvlink" if self._is_near(rank, other) else "network"] += size * (other != rank)
        return load

    def ring(self, rank: int, ranks: Sequence[int], shard: float) -> Load:
        """An all-gather or a reduce-scatter. Each of a node's ranks takes one ring out of it."""
        near, size = sum(self._is_near(rank, other) for other in ranks), shard * (len(ranks) - 1)
        network = 0.0 if near == len(ranks) else size / near
        return {"nvlink": size - network, "network": network}

    def seconds(self, load: Load) -> float:
        """The links work side by side, so the slower one decides."""
        times = [LATENCY[k] + size / getattr(self, k) / 1e9 for k, size in load.items() if size]
        return max(times, default=0.0) if self.takes_time else 0.0

    def milliseconds_on_links(self, load: Load) -> float:
        """Of each link in turn, with no latency."""
        return sum(size / getattr(self, k) / 1e6 for k, size in load.items()) * self.takes_time


class Clock:
    """It starts when the current stream gets here, for a transfer of `tokens` or of others."""

    def __init__(self, device: "torch.device", tokens: bool) -> None:
        import torch

        self.start, self.tokens = torch.empty((), dtype=torch.int64, device=device), tokens
        self._launch(0, 1, 32)

    def hold_sms(self, seconds: float, sms: int = SMS) -> None:
        """The current stream holds whole SMs until `seconds` after the start."""
        import torch

        whole_sm = torch.cuda.get_device_properties(self.start.device).shared_memory_per_block_optin  # type: ignore[attr-defined]
        self._launch(max(round(seconds * 1e9), 1), sms, 1024, whole_sm)

    def _launch(self, nanoseconds: int, *shape: int) -> None:
        from titan_mxfp8.backends import structs
        from titan_mxfp8.backends.driver import launch  # only CUDA builds of torch can import it

        arguments = structs.hold(start=self.start.data_ptr(), nanoseconds=nanoseconds)
        launch(arguments, (self.tokens, not nanoseconds), self.start.device, *shape)


@contextmanager
def holding_sms(
    device: "torch.device", seconds: float, sms: int = SMS, tokens: bool = False
) -> Iterator[None]:
    """`hold_sms`, from when the stream began the block's work."""
    clock = Clock(device, tokens)
    yield
    clock.hold_sms(seconds, sms)
