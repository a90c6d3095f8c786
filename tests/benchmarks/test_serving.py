"""The serving benchmark's accounting, on loads small enough to work out by hand."""

import pytest

from benchmarks.serving.__main__ import BASELINE, VARIANTS, as_json, project
from benchmarks.serving.cases import CASES, Case
from vllm_ironwood.planning.published import CHIPS


@pytest.mark.thorough
def test_a_long_prompt_is_counted_once_and_comes_sooner_when_it_is_split():
    (case,) = (case for case in CASES if case.name == "long")
    (row,) = as_json([case], {(case.name, variant): project(case, variant) for variant in VARIANTS})
    for prefix in ("", "baseline_"):
        tokens = row[f"{prefix}tokens_per_chip_second"] * CHIPS * row[f"{prefix}first_token_seconds"]
        assert tokens == pytest.approx(100_001)
    assert row["baseline_padding"] == pytest.approx(7 / 8, abs=0.01)
    assert row["padding"] < 0.01
    assert row["baseline_first_token_seconds"] > 3.3 * row["first_token_seconds"]
    assert row["measured_links_first_token_seconds"] > 1.3 * row["first_token_seconds"]


def test_throughput_is_what_the_clients_got_between_them():
    case = Case("small", 16, input_tokens=800, output_tokens=40, waves=4)
    result = project(case, BASELINE)
    per_client = result.tokens_per_user_second * (800 + 40) / 40
    assert result.tokens_per_chip_second * CHIPS == pytest.approx(case.clients * per_client, rel=0.05)
