"""The public functions check their arrays while they are traced. A kernel would fail far from the cause."""

from jax import Array


def check_array(name: str, array: Array, dtype: str | None = None, **axes: int | None) -> None:
    """`axes` are the array's, in order. A size of None allows any."""
    fits = array.ndim == len(axes) and all(size in (None, array.shape[i]) for i, size in enumerate(axes.values()))
    if not fits or dtype not in (None, array.dtype.name):
        shape = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"`{name}` is {array.dtype.name}{list(array.shape)}; pass {dtype or ''}[{shape}].")
