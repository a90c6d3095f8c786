"""Every computation on the devices is a named program, so that a caller can supply it from a cache."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh
from jax.stages import Compiled, Lowered, Wrapped

type Lower = Callable[[], Lowered]
type Compile = Callable[[str, Lower], Callable]


def lower_and_compile(name: str, lower: Lower) -> Callable:
    """The `Compile` that has no cache."""
    return lower().compile()


def compile_program(name: str, lower: Lower) -> Compiled:
    """For a deployment's programs, where running out of memory has a remedy among the flags."""
    try:
        return lower().compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        reason = str(error).splitlines()[0]
        raise ValueError(f"{name} does not fit; lower --max-num-batched-tokens or --max-num-seqs. {reason}") from error


def lower_for(mesh: Mesh | AbstractMesh, jitted: Wrapped, *shapes: Any) -> Lowered:
    """On an abstract mesh this needs no devices and no libtpu, and the result cannot be compiled."""
    return jitted.trace(*shapes).lower(lowering_platforms=(platform_of(mesh),))


def platform_of(mesh: Mesh | AbstractMesh) -> str:
    return mesh.abstract_mesh.abstract_device.platform
