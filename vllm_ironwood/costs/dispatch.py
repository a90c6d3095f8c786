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
        """The runs between the two halves of the slice share the links that join them. Sorting doubles HBM's work."""
        picked_fraction = 1 - (1 - 1 / self.devices) ** self.top_k
        tokens = max(picked_fraction * self.own_tokens + PACKED_ROWS / 2, PACKED_ROWS)
        run_bytes = tokens * self._round_trip_bytes
        chips = self.devices // self.chip.devices_per_chip
        longest_side = 2 ** -(-(chips.bit_length() - 1) // 3)
        crossing_bytes = (self.devices / 2) ** 2 * run_bytes
        return self._seconds(crossing_bytes * longest_side / chips, hbm_bytes=4 * self.devices * run_bytes)

    @property
    def _round_trip_bytes(self) -> int:
        return self.hidden * (self.item_bytes + (1 if self.as_fp8 else self.item_bytes))

    def _seconds(self, link_bytes: float, *, hbm_bytes: float) -> float:
        return link_bytes / self.chip.link_bytes_per_second + hbm_bytes / self.chip.hbm_bytes_per_second


def all_to_all_buckets(deployment: Deployment) -> list[int]:
    model = deployment.model
    layout = deployment.layout
    if not (model.experts and layout.shards_tokens):
        return []
    token = model.hidden, model.experts.top_k, ITEM_BYTES[deployment.dtype], deployment.fp8_activations
    has_kernel = deployment.uses_kernel("all_to_all")
    return [
        bucket
        for bucket in deployment.token_buckets
        if Exchange(has_kernel, deployment.chip, layout.devices, bucket // layout.tp, *token).prefers_all_to_all
    ]
