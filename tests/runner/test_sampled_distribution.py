"""The sampler against a NumPy one that sorts."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from scipy import stats

from vllm_ironwood.parallel.mesh import ALL_AXES, make_mesh
from vllm_ironwood.runner.device.sampling.metadata import SamplingMetadata, pack_metadata
from vllm_ironwood.runner.device.sampling.sample import choose
from vllm_ironwood.runner.device.sampling.top import top_logits
from vllm_ironwood.runner.plan import Sampling

VOCAB = 1024
DRAWS = 4000
LOGITS = np.random.default_rng(0).normal(scale=2.5, size=VOCAB).astype(np.float32)


def over_the_vocabulary(function, devices):
    """`function` takes logits and then arrays that every device has whole."""
    mesh = make_mesh(jax.devices(), dp=devices, tp=1)
    specs = (PartitionSpec(None, ALL_AXES), PartitionSpec())
    mapped = jax.shard_map(
        lambda logits, rest: function(logits, *rest), mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False
    )
    return jax.jit(lambda logits, *rest: mapped(logits, rest))


@functools.cache
def sampler(devices):
    return over_the_vocabulary(
        lambda logits, packed, at: choose(logits, SamplingMetadata.view(packed), positions=at).tokens, devices
    )


def draw(samplings, positions=1, *, devices=2):
    packed = np.stack([pack_metadata(sampling, prompt_length=1) for sampling in samplings], axis=1)
    positions = np.broadcast_to(positions, len(samplings)).astype(np.int32)[:, None]
    return np.array(sampler(devices)(np.tile(LOGITS, (len(samplings), 1)), packed, positions))[:, 0]


def true_distribution(temperature=1.0, top_k=VOCAB, top_p=1.0, min_p=0.0):
    order = np.argsort(-LOGITS)
    weights = np.exp((LOGITS[order] - LOGITS.max()).astype(np.float64) / temperature)
    weights[weights < min_p] = 0
    weights[top_k:] = 0
    weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    return (weights / weights.sum())[np.argsort(order)]


def chance_of_so_poor_a_fit(drawn, probabilities):
    expected = len(drawn) * probabilities
    counts = np.bincount(drawn, minlength=VOCAB)
    rare = expected < 5
    pooled = [np.append(values[~rare], values[rare].sum()) for values in (counts, expected)]
    return stats.chisquare(*(values[pooled[1] > 0] for values in pooled)).pvalue


@pytest.mark.parametrize(
    "style",
    [
        {},
        {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
        {"temperature": 2.0, "top_k": 32},
        {"temperature": 2.0, "top_k": 33},
        {"temperature": 1.5, "top_p": 0.5},
        {"temperature": 1.5, "top_k": 100, "top_p": 0.7},
        {"min_p": 0.02},
        {"temperature": 1.5, "min_p": 0.1, "top_k": 30, "top_p": 0.8},
        {"temperature": 1.5, "min_p": 0.05, "top_k": 5000, "top_p": 0.8},
    ],
    ids=str,
)
def test_tokens_are_drawn_from_the_filtered_distribution(style):
    drawn = draw([Sampling(seed=seed, **style) for seed in range(DRAWS)])
    probabilities = true_distribution(**style)
    assert set(np.flatnonzero(DRAWS * probabilities > 12)) <= set(drawn) <= set(np.flatnonzero(probabilities))
    assert chance_of_so_poor_a_fit(drawn, probabilities) > 0.001


def test_one_seed_draws_afresh_at_each_position_and_a_wrong_temperature_would_show():
    drawn = draw([Sampling(seed=7)] * DRAWS, positions=1 + np.arange(DRAWS))
    assert chance_of_so_poor_a_fit(drawn, true_distribution()) > 0.001
    assert chance_of_so_poor_a_fit(drawn, true_distribution(temperature=0.9)) < 1e-6


def test_a_seed_draws_the_same_token_on_any_number_of_devices():
    samplings = [Sampling(seed=seed << 32, top_k=seed % 50, top_p=0.9) for seed in range(DRAWS)]
    drawn = draw(samplings)
    assert len(set(drawn)) > 30
    assert np.array_equal(drawn[:64], draw(samplings[:64], devices=8))


def test_the_largest_logits_are_found_even_when_they_crowd_into_one_group():
    logits = np.random.default_rng(1).normal(size=(3, 2 * 128 * 50)).astype(np.float32)
    logits[1, 7000:7040] += 10
    logits[2, ::128] += 10
    values, ids = over_the_vocabulary(lambda logits: top_logits(logits, 20, named=20), devices=2)(logits)
    assert np.array_equal(ids, np.argsort(-logits)[:, :20])
    assert np.array_equal(values, -np.sort(-logits)[:, :20])
