"""The integers that steer each kernel of a program, worked out on the CPU from the arguments whose values are given."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tests.compile.hlo_arrays import results_of
from vllm_ironwood.compilation import hlo

# Larger arrays are activations, weights and caches, on which no path depends.
MOST_ELEMENTS = 2**26
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}


@dataclass(frozen=True)
class KernelCall:
    name: str
    sizes: list[int]
    values: list[Any]  # None where unknown


def kernel_calls(program: Any, arguments: Sequence[Any]) -> list[KernelCall]:
    """The Pallas calls of a closed jaxpr, in order, as its first device makes them outside loops and conditionals."""
    calls: list[KernelCall] = []
    with jax.default_device(jax.devices("cpu")[0]):
        _evaluate(program, [None if isinstance(leaf, jax.ShapeDtypeStruct) else leaf for leaf in arguments], calls)
    return calls


def _evaluate(program: Any, arguments: Sequence[Any], calls: list[KernelCall]) -> list[Any]:
    jaxpr = getattr(program, "jaxpr", program)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(program, "consts", ()), *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else known.get(atom)

    for equation in jaxpr.eqns:
        values = [read(atom) for atom in equation.invars]
        name = equation.primitive.name
        params = equation.params
        if name == "mpmd_map":  # pl.kernel
            calls.append(KernelCall(params["name"], [atom.aval.size for atom in equation.invars], values))
            continue
        if name == "pallas_call":
            calls.append(
                KernelCall(
                    params["name"] or params["jaxpr"].debug_info.func_name,
                    [atom.aval.size for atom in equation.invars],
                    values,
                )
            )
            params = {**params, "interpret": True}
        if name == "shard_map":
            shards = zip(values, params["jaxpr"].invars, strict=True)
            _evaluate(params["jaxpr"], [_first_shard(value, own.aval.shape) for value, own in shards], calls)
            continue
        if name in _CALLS:
            results = _evaluate(params.get("jaxpr") or params.get("call_jaxpr") or params["call"], values, calls)
        elif name == "axis_index":
            results = [np.int32(0)]
        elif "axis_index_groups" in params:  # a collective
            continue
        elif all(value is not None for value in values) and all(map(_is_small_array, equation.outvars)):
            results = equation.primitive.bind(*values, **equation.primitive.get_bind_params(params))
            results = results if equation.primitive.multiple_results else [results]
        else:
            continue
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _first_shard(value: Any, shape: tuple[int, ...]) -> Any:
    return None if value is None else np.asarray(value)[tuple(map(slice, shape))]


def _is_small_array(variable: Any) -> bool:
    return isinstance(variable.aval, jax.core.ShapedArray) and variable.aval.size <= MOST_ELEMENTS


def take_operands(instruction: hlo.Operation, calls: list[KernelCall]) -> dict[int, np.ndarray]:
    """Remove the first call with this operation's name and sizes, and return the words of its known integers."""
    arrays = [results_of(operand)[0] for operand in instruction.operands]
    sizes = [array.size for array in arrays]
    for position, call in enumerate(calls):
        if call.name == instruction.kernel and call.sizes == sizes:
            values = {index: np.asarray(value) for index, value in enumerate(calls.pop(position).values)}
            return {
                index: _words_in_memory(value, arrays[index].layout)
                for index, value in values.items()
                if value.dtype in (np.int32, np.uint32, np.bool_)
            }
    return {}


def _words_in_memory(value: np.ndarray, layout: str) -> np.ndarray:
    """Lay out a 32-bit array as the compiler does: padded, and tile after tile."""
    tile = [int(side) for side in re.findall(r"\d+", match[1])] if (match := re.search(r"T\((.*?)\)", layout)) else []
    words = value.astype(np.uint32).reshape((1,) * (len(tile) - value.ndim) + value.shape)
    tile = [1] * (words.ndim - len(tile)) + tile
    words = np.pad(words, [(0, -size % side) for size, side in zip(words.shape, tile, strict=True)])
    tiles = words.reshape([part for size, side in zip(words.shape, tile, strict=True) for part in (size // side, side)])
    return tiles.transpose([*range(0, tiles.ndim, 2), *range(1, tiles.ndim, 2)]).ravel()
