"""The two ways to take tokens to the experts and back, and which is quicker by arithmetic, under even routing."""

from dataclasses import dataclass

from vllm_ironwood.costs.collectives import DEVICE_COUNTS, least_link_bytes
from vllm_ironwood.specs import ITEM_BYTES, PACKED_ROWS, Chip, Deployment

HOST_DEVICES = 8


@dataclass(frozen=True)
class Exchange:
    """One layer's. The slice is taken to be as near to a cube as it can be, with no links that wrap around."""

    has_kernel: bool  # for the all-to-all, whose reference gathers every buffer whole
    chip: Chip
    devices: int
    own_tokens: int
    hidden: int
    top_k: int
    item_bytes: int
    as_fp8: bool

    @property
    def prefers_all_to_all(self) -> bool:
        """One host keeps to the simpler way, and beyond the reduce-scatter's reach there is no choice."""
        if self.devices <= HOST_DEVICES or not self.has_kernel:
            return False
        return self.devices > DEVICE_COUNTS[-1] or self.all_to_all_seconds < self.all_gather_seconds

    @property
    def all_gather_seconds(self) -> float:
        """Every device gets every token, and returns a sum for each. Both are written once and read once."""
        shard_bytes = self.own_tokens * self._round_trip_bytes
        return self._seconds(least_link_bytes(self.devices, shard_bytes), hbm_bytes=2 * self.devices * shard_bytes)

    @property
    def all_to_all_seconds(self) -> float:
        """Sorting doubles HBM's work."""
        return self._seconds(self.all_to_all_link_bytes, hbm_bytes=4 * self.devices * self._run_bytes)

    @property
    def all_to_all_link_bytes(self) -> float:
        """There and back. The runs between the two halves of the slice share the links that join them."""
        chips = self.devices // self.chip.devices_per_chip
        longest_side = 2 ** -(-(chips.bit_length() - 1) // 3)
        crossing_bytes = (self.devices / 2) ** 2 * self._run_bytes
        return crossing_bytes * longest_side / chips

    @property
    def picked_fraction(self) -> float:
        """Of the tokens, that have an expert on a given device."""
        return 1 - (1 - 1 / self.devices) ** self.top_k

    @property
    def _run_bytes(self) -> float:
        tokens = max(self.picked_fraction * self.own_tokens + PACKED_ROWS / 2, PACKED_ROWS)
        return tokens * self._round_trip_bytes

    @property
    def _round_trip_bytes(self) -> int:
        return self.hidden * (self.item_bytes + (1 if self.as_fp8 else self.item_bytes))

    def _seconds(self, link_bytes: float, *, hbm_bytes: float) -> float:
        return link_bytes / self.chip.link_bytes_per_second + hbm_bytes / self.chip.hbm_bytes_per_second


def exchange_of(deployment: Deployment, bucket: int) -> Exchange | None:
    """None if no token has to travel to its experts."""
    model = deployment.model
    layout = deployment.layout
    if not (model.experts and layout.shards_tokens):
        return None
    token = model.hidden, model.experts.top_k, ITEM_BYTES[deployment.dtype], deployment.fp8_activations
    return Exchange(deployment.uses_kernel("all_to_all"), deployment.chip, layout.devices, bucket // layout.tp, *token)


def all_to_all_buckets(deployment: Deployment) -> list[int]:
    exchanges = {bucket: exchange_of(deployment, bucket) for bucket in deployment.all_buckets}
    return [bucket for bucket, exchange in exchanges.items() if exchange and exchange.prefers_all_to_all]
