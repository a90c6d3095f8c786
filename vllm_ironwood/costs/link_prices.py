"""The time of a step's collectives, by arithmetic or as others measured such collectives on Ironwood."""

from dataclasses import dataclass

from vllm_ironwood.costs.collectives import least_link_bytes
from vllm_ironwood.specs import ITEM_BYTES, PACKED_ROWS, Deployment

IN_CHIP_LINKS = 6  # a chip's halves are joined as if by this many links; Google publishes only the ratio

# From vllm-torchtpu 0.29, on one host. `vmem_resident_moe/README.md` has a small all-reduce at 7.7 us and 0.041 us for
# each KB. `fused_moe_ep.py` has a reduce-scatter of 134 MB at 1,190 us, for which the links' rate gives 503.
MEASURED_LATENCY_SECONDS = 7.7e-6
MEASURED_ALL_REDUCE_SECONDS_PER_BYTE = 0.041e-9
MEASURED_SLOWDOWN = (1190 - 7.7) / 503


@dataclass(frozen=True, slots=True)
class LinkPrices:
    """In seconds. A collective over one device is free."""

    deployment: Deployment
    measured: bool
    latency: float  # of a collective
    per_byte: float  # on its busiest link

    @classmethod
    def of(cls, deployment: Deployment, *, measured: bool) -> "LinkPrices":
        per_byte = 1 / deployment.chip.link_bytes_per_second
        if measured:
            return cls(deployment, measured, MEASURED_LATENCY_SECONDS, MEASURED_SLOWDOWN * per_byte)
        return cls(deployment, measured, 0, per_byte)

    def gather_seconds(self, devices: int, shard_bytes: float) -> float:
        """An all-gather, or a reduce-scatter."""
        if devices == 1:
            return 0
        link_bytes = least_link_bytes(devices, round(shard_bytes)) or shard_bytes / IN_CHIP_LINKS
        return self.latency + link_bytes * self.per_byte

    def all_reduce_seconds(self, devices: int, array_bytes: float) -> float:
        return 2 * self.gather_seconds(devices, array_bytes / devices)

    def all_to_all_seconds(self, devices: int, sent_bytes: float) -> float:
        """On one host, the busiest link carries about as much as one device sends."""
        if devices == 1:
            return 0
        link_bytes = sent_bytes if devices > 2 else sent_bytes / 2 / IN_CHIP_LINKS
        return self.latency + link_bytes * self.per_byte

    def layer_seconds(self, bucket: int) -> float:
        """Around one layer's mixer and its feed-forward."""
        deployment = self.deployment
        layout = deployment.layout
        values = bucket * deployment.model.hidden
        array_bytes = values * ITEM_BYTES[deployment.dtype]
        in_rank = self.all_reduce_seconds(layout.tp, array_bytes)
        if self.measured and bucket % (PACKED_ROWS * layout.tp):
            in_rank = self.latency + array_bytes * MEASURED_ALL_REDUCE_SECONDS_PER_BYTE
        if not (deployment.model.experts and layout.shards_tokens):
            return 2 * in_rank
        sent_bytes = values if deployment.fp8_activations else array_bytes
        there = self.gather_seconds(layout.devices, sent_bytes / layout.tp)
        back = self.gather_seconds(layout.devices, array_bytes / layout.tp)
        return in_rank + there + back
