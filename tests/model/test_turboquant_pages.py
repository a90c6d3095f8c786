"""Each TurboQuant format through the engine, against transformers with a NumPy form of the codec."""

from functools import partial

import numpy as np
import pytest

from tests.engines import Engine, chosen_logprobs, greedy, tokens
from tests.turboquant import FORMATS, in_transformers, through

LAYOUTS = [{"data_parallel_size": 2}, {"tensor_parallel_size": 4}, {"data_parallel_size": 2, "tensor_parallel_size": 2}]


def assert_matches(name, checkpoint, outputs):
    def mean_error():
        scored = [(out.prompt_token_ids, out.outputs[0].token_ids, chosen_logprobs(out)) for out in outputs]
        return np.concatenate([checkpoint.errors(*request) for request in scored]).mean()

    with in_transformers(partial(through, name)):
        error = mean_error()
    print(f"{name}: {error:.2g} from the codec, and {(plain := mean_error()):.2g} from floats")
    assert error < min(1e-2, plain / 10)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(name, LAYOUTS[index % 3], marks=[] if name == "turboquant_4bit_nc" else pytest.mark.thorough)
        for index, name in enumerate(FORMATS)
    ],
)
def test_a_format_matches_with_drafts_and_a_cached_prefix(checkpoint, name, layout):
    engine = Engine(checkpoint.folder, kv_cache_dtype=name, block_size=128, drafts=2, **layout)
    engine.fill_caches_with_nan()
    rng = np.random.default_rng(0)
    first = engine.generate(*((tokens(rng, length), greedy(12)) for length in (1, 122, 270)))
    (second,) = engine.generate((first[2].prompt_token_ids + tokens(rng, 5), greedy(12)))
    assert second.num_cached_tokens >= 128
    assert_matches(name, checkpoint, [*first, second])


@pytest.mark.thorough
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_matches_across_a_page_in_the_interpreter(checkpoint, name):
    flags = {"block_size": 128, "max_num_batched_tokens": 128, "additional_config": {"kernels": "interpret"}}
    engine = Engine(checkpoint.folder, kv_cache_dtype=name, **flags)
    engine.fill_caches_with_nan()
    assert_matches(name, checkpoint, engine.generate((tokens(np.random.default_rng(0), 126), greedy(5))))
