"""Kernels that are quick to compile and wrong at will: a reference, put where the Pallas kernel is looked up."""

from functools import partial
from importlib import import_module

import jax
from jax import lax

from vllm_ironwood.kernels.select import FOLDERS


def never_ending(right, x, **keywords):
    """A fault for a collective: the device loops for ever, with the caller waiting in the runtime."""
    out = right(x, **keywords)
    return lax.while_loop(lambda out: (out == out).all(), lambda out: -out, out)


def halting(right, *arguments, **keywords):
    """A fault that shows only when the program runs."""

    def halt(out):
        raise RuntimeError("core halted")

    out = right(*arguments, **keywords)
    return jax.pure_callback(halt, jax.ShapeDtypeStruct(out.shape, out.dtype), out)


def _without_target(function, *arguments, target, **keywords):
    return function(*arguments, **keywords)


def replace_kernels(monkeypatch, **faults):
    """A fault takes the reference, and then the operation's arguments."""
    for kernel, folder in FOLDERS.items():
        reference = getattr(import_module(f"vllm_ironwood.kernels.{folder}.reference"), kernel)
        stand_in = partial(_without_target, partial(faults[kernel], reference) if kernel in faults else reference)
        monkeypatch.setattr(import_module(f"vllm_ironwood.kernels.{folder}.pallas"), kernel, stand_in)
