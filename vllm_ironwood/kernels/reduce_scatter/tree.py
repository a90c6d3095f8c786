"""The order in which the reduce-scatter adds, and the size of its micro-batches.

Bit 0 of a device's index is the half of the chip, the next three are links within a cube of eight chips, and each
higher bit is two links, to the next cube.
"""

import math
from dataclasses import dataclass
from typing import Any

from vllm_ironwood.costs.collectives import CUBE_LINKS, check_device_count
from vllm_ironwood.specs import MIB, PACKED_ROWS, Chip

BUFFERS = 2  # micro-batches in each inbox and each sum
VMEM_FRACTION = 0.75  # the rest is for spills, and for what XLA prefetches across the kernel


@dataclass(frozen=True)
class Tree:
    """A binomial tree toward every device at once: level 0 crosses the chip, and each further level one link.

    A device has one relay per destination, named by the levels that remain on the way there, one bit each. A relay adds
    the device's own rows to its children's sums, and passes the result along its lowest level, to the relay that lacks
    that bit. Relay 0 has arrived. Odd relays have no children, so only sums over a whole chip ever leave one.
    """

    devices: int

    def __post_init__(self) -> None:
        check_device_count(self.devices)

    @property
    def levels(self) -> int:
        return self.devices.bit_length() - 1

    def level(self, relay: int) -> int:
        """The level along which a relay sends. Relay 0 is above them all."""
        return (relay & -relay).bit_length() - 1 if relay else self.levels

    def children(self, relay: int) -> list[int]:
        return [relay | 1 << level for level in range(self.level(relay))]

    def delay(self, relay: int) -> int:
        """The step at which a relay starts: one after its children, and no sooner than its parent needs."""
        return self.levels - relay.bit_count()

    def neighbour(self, device: Any, level: int) -> Any:
        """The device across a level, for an index that may be traced.

        The halves of a chip take its links in opposite orders, which loads them evenly. Longer ways come last,
        when the least is left to send.
        """
        links = min(self.levels - 1, CUBE_LINKS)
        return device ^ 1 << (level + device % 2 * (links + 1 - 2 * level) if 0 < level <= links else level)

    def destination(self, device: Any, relay: int) -> Any:
        """The device whose rows a relay carries."""
        for level in range(self.levels):
            if relay >> level & 1:
                device = self.neighbour(device, level)
        return device

    @property
    def buffers(self) -> int:
        """Micro-batches in VMEM: an inbox for each relay that sends, and the own rows of each one that adds."""
        return BUFFERS * (self.devices - 1 + self.devices // 2)


def micro_batch_rows(tree: Tree, shape: tuple[int, ...], item_bytes: int, chip: Chip) -> int:
    """How many of a device's rows, `shape[0]`, move at a time: a half or a quarter, or fewer to fit VMEM."""
    rows = shape[0]
    if len(shape) < 2 or rows == 0 or rows % PACKED_ROWS or shape[-1] % 128:
        raise ValueError(
            f"Cannot reduce-scatter to {list(shape)} per device; pad the rows to a multiple of {PACKED_ROWS} "
            "and the last axis to a multiple of 128."
        )
    # The links idle while the first micro-batch crosses the chip, but each further one costs a round of DMAs.
    parts = 4 if math.prod(shape) * item_bytes >= MIB else 2
    for size in range(max(rows // parts // PACKED_ROWS, 1) * PACKED_ROWS, 0, -PACKED_ROWS):
        if rows % size == 0 and vmem_bytes(tree, (size, *shape[1:]), item_bytes) <= VMEM_FRACTION * chip.vmem_bytes:
            return size
    raise ValueError(f"Rows of {list(shape[1:])} do not fit VMEM in a reduce-scatter; split them over several calls.")


def vmem_bytes(tree: Tree, micro_batch: tuple[int, ...], item_bytes: int) -> int:
    *outer, sublanes, lanes = micro_batch
    tile = 8 * 4 // item_bytes
    return tree.buffers * math.prod(outer) * math.ceil(sublanes / tile) * tile * lanes * item_bytes
