"""What a trainer does to a model, and ways to watch an engine meanwhile."""

import copy
import gc
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import jax
import pytest
import torch

from tests.engines import assert_right, greedy


def trained(checkpoint, seed):
    """A copy in which every weight has moved, and is no longer a bfloat16 number."""
    model = copy.deepcopy(checkpoint.model)
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.parameters():
        tensor.data *= 1 + 0.2 * torch.randn(tensor.shape, generator=generator)
    return replace(checkpoint, model=model)


def push(engine, weights):
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})


def reload(engine, path):
    engine.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(path)})


def through_one_buffer(model):
    """As a trainer that gathers its shards does: each tensor is gone when the next is asked for."""
    buffer = torch.empty(max(tensor.numel() for tensor in model.parameters()))
    for name, tensor in model.named_parameters():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor.data)
        buffer.fill_(torch.nan)


def failing_midway(model):
    tensors = list(model.named_parameters())
    yield from tensors[: len(tensors) // 2]
    raise ConnectionError("The trainer has gone.")


def device_bytes():
    """Of every buffer on every device. Several arrays may share one."""
    gc.collect()
    shards = [shard.data for array in jax.live_arrays() for shard in array.addressable_shards]
    return sum({(shard.device, shard.unsafe_buffer_pointer()): shard.nbytes for shard in shards}.values())


def bytes_of(tree):
    return sum(shard.data.nbytes for array in jax.tree.leaves(tree) for shard in array.addressable_shards)


@contextmanager
def failures(engine):
    """The errors that a server would answer with. The offline engine drops them."""
    scheduler = engine.core.scheduler
    with mock.patch.object(scheduler, "_fail", wraps=scheduler._fail) as fail:
        errors = []
        yield errors
        errors += [call.args[1] for call in fail.call_args_list]


def thorough(*cases):
    return [pytest.param(case, marks=pytest.mark.thorough) for case in cases]


def call(engine, method, **arguments):
    return engine.llm.collective_rpc(method, kwargs=arguments)


def cached_tokens(engine, checkpoint, prompt):
    """Of a request that must be answered as `checkpoint` would."""
    (output,) = engine.generate((prompt, greedy(4)))
    assert len(output.outputs[0].token_ids) == 4
    assert_right(checkpoint, [output])
    return output.num_cached_tokens


def refusal_of_a_request(engine, prompt):
    with failures(engine) as errors:
        (output,) = engine.generate((prompt, greedy(2)))
    assert (output.outputs[0].finish_reason, output.outputs[0].token_ids) == ("error", [])
    return errors[0].message
