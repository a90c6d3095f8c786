"""Hands each program its arrays in the order and tiling in memory that it was compiled for.

`jax.jit` does so by itself, but a program compiled ahead of time refuses any other. On a CPU there is one layout. On a
TPU `device_put` and the loading programs give the runtime's default, and the steps are compiled with an option that
bears on tiling. It should leave their arguments alone; if it does not, this turns a refusal into a copy.
"""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
from jax._src.interpreters.pxla import is_default_layout
from jax.experimental.layout import Format
from jax.stages import Compiled

from vllm_ironwood.log import logger


def accepting_any_layout(programs: Mapping[str, Compiled]) -> dict[str, Callable]:
    """If all take and return default layouts, they come back as they are, and a step pays nothing."""
    unusual = [name for name, program in programs.items() if not _has_default_layouts(program)]
    if not unusual:
        return dict(programs)
    logger.warning(
        "These programs do not use the devices' default layouts, so some of their arguments are copied on the way "
        "in: %s. Results are the same. Please report it.",
        ", ".join(unusual),
    )
    return {name: partial(_call, program, program.input_formats[0]) for name, program in programs.items()}


class Relayout:
    """Moves a tree of kept arrays between the layouts that it has now and those of `formats`, with no later compiling.

    An array that has to be copied is freed before the next is. One that is in place already is left alone.
    """

    def __init__(self, arrays: Any, formats: Any) -> None:
        own = jax.tree.map(lambda array: array.format, arrays)
        self._there = jax.tree.map(_move_between, arrays, own, formats)
        self._back = jax.tree.map(_move_between, arrays, formats, own)

    def there(self, arrays: Any) -> Any:
        return jax.tree.map(operator.call, self._there, arrays)

    def back(self, arrays: Any) -> Any:
        return jax.tree.map(operator.call, self._back, arrays)


def _move_between(like: jax.Array, source: Format, target: Format) -> Callable[[jax.Array], jax.Array]:
    if source.layout is None or target.layout in (None, source.layout):
        return lambda array: array
    shape = jax.ShapeDtypeStruct(like.shape, like.dtype)
    copy = jax.jit(lambda array: array, in_shardings=source, out_shardings=target).lower(shape).compile()

    def move(array: Any) -> jax.Array:
        if array.format.layout == target.layout:
            return array
        moved = jax.block_until_ready(copy(array))
        array.delete()
        return moved

    return move


def _call(program: Compiled, formats: tuple, *arguments: Any) -> Any:
    return program(*jax.tree.map(_in_format, arguments, formats))


def _in_format(array: Any, format: Format) -> Any:
    """JAX itself lays out what comes from the host. An argument that the program does not read has no layout."""
    if not hasattr(array, "format") or format.layout in (None, array.format.layout):
        return array
    return jax.device_put(array, format)


def _has_default_layouts(program: Compiled) -> bool:
    shapes = jax.tree.leaves((program.args_info, program.out_info))
    formats = jax.tree.leaves((program.input_formats, program.output_formats))
    return all(
        is_default_layout(format.layout, format.sharding, jax.ShapeDtypeStruct(shape.shape, shape.dtype))
        for shape, format in zip(shapes, formats, strict=True)
    )
