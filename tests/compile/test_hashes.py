"""A hash changes with what the compiler sees, and with nothing else."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tests.compile.hashes import kernel_hash, lower_on_one_device, program_hash

TILE = jax.ShapeDtypeStruct((8, 128), jnp.float32)


def double(x_vmem, out_vmem):
    out_vmem[...] = 2 * x_vmem[...]


def moved_and_renamed(source_vmem, target_vmem):
    value = source_vmem[...]
    target_vmem[...] = 2 * value


def triple(x_vmem, out_vmem):
    out_vmem[...] = 3 * x_vmem[...]


def hashes(body=double, *, around=jnp.sin, field="result", options=(), **compiler_params):
    kernel = pl.pallas_call(body, TILE, name="scale", compiler_params=pltpu.CompilerParams(**compiler_params))
    lowered = lower_on_one_device(lambda x: {field: jax.jit(around)(kernel(x))}, TILE)
    return kernel_hash(lowered), program_hash(lowered, dict(options))


def test_moving_and_renaming_code_changes_no_hash():
    assert hashes(moved_and_renamed, around=lambda x: jnp.sin(x), field="renamed") == hashes()


@pytest.mark.parametrize("change", [{"body": triple}, {"vmem_limit_bytes": 2**20}])
def test_a_kernels_body_and_its_compiler_parameters_change_both_hashes(change):
    assert set(hashes(**change)).isdisjoint(hashes())


@pytest.mark.parametrize("change", [{"around": jnp.cos}, {"options": {"xla_tpu_scoped_vmem_limit_kib": 1}}])
def test_what_is_around_a_kernel_changes_only_the_programs_hash(change):
    kernel, program = hashes()
    other_kernel, other_program = hashes(**change)
    assert other_kernel == kernel
    assert other_program != program


def test_a_program_without_a_kernel_has_no_kernel_hash():
    with pytest.raises(ValueError, match="no Mosaic kernel"):
        kernel_hash(lower_on_one_device(jnp.sin, TILE))
