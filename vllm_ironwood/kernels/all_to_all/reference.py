"""The ragged all-to-all in plain JAX: the definition. It moves every row to every device, and then picks."""

import jax.numpy as jnp
from jax import Array, lax


def all_to_all(x: Array, *, counts: Array, rows: int, axes: tuple[str, ...]) -> Array:
    """Return [rows, columns]: the runs for this device, end to end in their senders' order. What follows is undefined.

    x holds this device's runs, end to end in their receivers' order. counts: i32[senders, receivers], the same on all
    devices, has the runs' lengths, in multiples of 16. Call it inside `shard_map`.
    """
    device = lax.axis_index(axes)
    row = jnp.arange(rows)
    lengths = counts[:, device]
    starts_there = starts(counts, axis=1)[:, device]
    sender = jnp.searchsorted(jnp.cumsum(lengths), row, side="right", method="compare_all")
    return lax.all_gather(x, axes).at[sender, (starts_there - starts(lengths))[sender] + row].get(mode="fill")


def starts(lengths: Array, *, axis: int = 0) -> Array:
    return jnp.cumsum(lengths, axis=axis) - lengths
