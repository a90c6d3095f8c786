"""How many devices a collective can span, and the least that it puts on the links."""

DEVICE_COUNTS = (1, 2, 4, 8, 16, 32, 64)
CUBE_LINKS = 3  # of each chip, within a cube of eight


def least_link_bytes(devices: int, shard_bytes: int) -> int:
    """What the busiest link must carry one way in a reduce-scatter or an all-gather.

    A chip exchanges one shard with each device outside it. In a corner it has one link for each axis of the slice.
    """
    links = min((devices // 2).bit_length() - 1, CUBE_LINKS)
    return (devices - 2) * shard_bytes // links if links > 0 else 0


def check_device_count(devices: int) -> None:
    if devices not in DEVICE_COUNTS:
        raise ValueError(
            f"A Pallas collective cannot span {devices} devices; use a power of two up to {DEVICE_COUNTS[-1]}, "
            "or its reference."
        )
