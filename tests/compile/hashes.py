"""Hashes of what JAX hands to the TPU compiler. While one is unchanged, so is the compiler's verdict on it.

They leave out source locations and the names of Python functions and fields, so moving or renaming code changes none.
"""

import base64
import functools
import hashlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax._src.interpreters import mlir
from jax._src.lib import tpu
from jax.extend.mlir import ir
from jax.stages import Lowered

from tests.slices import describe_slice
from vllm_ironwood.compilation.lowering import lower_for
from vllm_ironwood.parallel.mesh import make_mesh

_KERNEL_CONFIG = re.compile(r'(?<=backend_config = )"(\{\\22custom_call_config[^"]*)"')
_FUNCTION = re.compile(r"^  func\.func \w+ @(\S+?)(\(.*?^  \})$", re.MULTILINE | re.DOTALL)
_CALLEE = re.compile(r"(?<=[ .]call @)[^\s(]+")
_RESULT_NAME = re.compile(r'jax\.result_info = "[^"]*"')


def lower_on_one_device(function: Callable[..., Any], *arguments: Any) -> Lowered:
    """For Ironwood, without libtpu. Each argument is a pytree of anything with a shape and a dtype."""
    mesh = make_mesh(describe_slice(), dp=1, tp=1).abstract_mesh
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
    with jax.sharding.use_abstract_mesh(mesh):  # from which Pallas learns the chip
        return lower_for(mesh, jax.jit(function), *shapes)


def kernel_hash(lowered: Lowered) -> str:
    """Of the Pallas kernels in a program, without the XLA operations around them."""
    hashes = {_mosaic_hash(config) for config in _KERNEL_CONFIG.findall(lowered.as_text())}
    if not hashes:
        raise ValueError("The program has no Mosaic kernel; lower it for a TPU, outside the interpreter.")
    return _digest(" ".join(sorted(hashes)))


def program_hash(lowered: Lowered, compiler_options: Mapping[str, Any]) -> str:
    """Of a whole program: its StableHLO, shardings and donations, its kernels, and the options to compile it with."""
    text = _KERNEL_CONFIG.sub(lambda config: _mosaic_hash(config[1]), lowered.as_text())
    functions = dict(_FUNCTION.findall(_RESULT_NAME.sub("", text)))

    @functools.cache
    def function_hash(name: str) -> str:
        return _digest(_CALLEE.sub(lambda callee: function_hash(callee[0]), functions[name]))

    return _digest(function_hash("main") + json.dumps(compiler_options, sort_keys=True))


def _mosaic_hash(escaped_config: str) -> str:
    """Of one kernel's Mosaic module and its compiler parameters."""
    config = json.loads(escaped_config.replace(r"\22", '"').replace(r"\0A", "\n"))
    kernel = config["custom_call_config"]
    kernel.pop("debug_locations", None)
    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(base64.b64decode(kernel["body"]))
        module.operation.walk(_drop_identity_cast)
        kernel["body"] = module.operation.get_asm(enable_debug_info=False)
    return _digest(json.dumps(config, sort_keys=True))


def _drop_identity_cast(operation: ir.Operation) -> ir.WalkResult:
    """JAX casts a vector to its own shape, or does not, according to the mesh that the kernel was called under."""
    if operation.name.endswith("vector.shape_cast") and operation.result.type == operation.operands[0].type:
        operation.result.replace_all_uses_with(operation.operands[0])
        operation.erase()
    return ir.WalkResult.ADVANCE


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
