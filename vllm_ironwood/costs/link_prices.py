"""The time of a step's collectives, by arithmetic or as others measured such collectives on Ironwood."""

from dataclasses import dataclass

from vllm_ironwood.costs.collectives import least_link_bytes
from vllm_ironwood.costs.dispatch import exchange_of
from vllm_ironwood.costs.work import Work
from vllm_ironwood.specs import ITEM_BYTES, PACKED_ROWS, Deployment

IN_CHIP_LINKS = 6  # a chip's halves are joined as if by this many links; Google publishes only the ratio

# From vllm-torchtpu 0.29, on one host. `vmem_resident_moe/README.md` has a small all-reduce at 7.7 us and 0.041 us for
# each KB. `fused_moe_ep.py` has a reduce-scatter of 134 MB at 1,190 us, for which the links' rate gives 503.
MEASURED_LATENCY_SECONDS = 7.7e-6
MEASURED_ALL_REDUCE_SECONDS_PER_BYTE = 0.041e-9
MEASURED_SLOWDOWN = (1190 - 7.7) / 503
BUTTERFLY_COPIES = 2  # of the array on each link, in the small all-reduce: one from each half of the chip


@dataclass(frozen=True)
class LinkPrices:
    """A collective's `links` are its busiest link's bytes at the peak rate. Over one device it is free."""

    deployment: Deployment
    measured: bool

    def gather(self, devices: int, shard_bytes: float) -> Work:
        """An all-gather, or a reduce-scatter."""
        if devices == 1:
            return Work()
        return self._collective(least_link_bytes(devices, round(shard_bytes)) or shard_bytes / IN_CHIP_LINKS)

    def all_reduce(self, devices: int, array_bytes: float) -> Work:
        """As a reduce-scatter and an all-gather."""
        return 2 * self.gather(devices, array_bytes / devices)

    def small_all_reduce(self, devices: int, array_bytes: float) -> Work:
        """Our kernel for too few tokens to scatter. It sends more than it must, in half the hops."""
        if devices == 1:
            return Work()
        link_bytes = BUTTERFLY_COPIES * array_bytes if devices > 2 else array_bytes / IN_CHIP_LINKS
        seconds = link_bytes / self.deployment.chip.link_bytes_per_second
        if self.measured:
            seconds = MEASURED_LATENCY_SECONDS + link_bytes / BUTTERFLY_COPIES * MEASURED_ALL_REDUCE_SECONDS_PER_BYTE
        least = self.all_reduce(devices, array_bytes).links
        return Work(links=least, overhead=max(seconds - least, 0))

    def all_to_all(self, devices: int, sent_bytes: float) -> Work:
        """On one host, the busiest link carries about as much as one device sends."""
        if devices == 1:
            return Work()
        return self._collective(sent_bytes if devices > 2 else sent_bytes / 2 / IN_CHIP_LINKS)

    def layer(self, bucket: int) -> Work:
        """Around one layer's mixer and its feed-forward."""
        deployment = self.deployment
        layout = deployment.layout
        values = bucket * deployment.model.hidden
        array_bytes = values * ITEM_BYTES[deployment.dtype]
        add_up = self.small_all_reduce if bucket % (PACKED_ROWS * layout.tp) else self.all_reduce
        in_rank = add_up(layout.tp, array_bytes)
        exchange = exchange_of(deployment, bucket)
        if not exchange:
            return 2 * in_rank
        if exchange.prefers_all_to_all:
            # The counts are gathered, the tokens go out, and their sums come back.
            return in_rank + self._collective(exchange.all_to_all_link_bytes, count=3)
        sent_bytes = values if deployment.fp8_activations else array_bytes
        there = self.gather(layout.devices, sent_bytes / layout.tp)
        back = self.gather(layout.devices, array_bytes / layout.tp)
        return in_rank + there + back

    def _collective(self, link_bytes: float, *, count: int = 1) -> Work:
        least = link_bytes / self.deployment.chip.link_bytes_per_second
        seconds = count * MEASURED_LATENCY_SECONDS + MEASURED_SLOWDOWN * least if self.measured else least
        return Work(links=least, overhead=seconds - least)
