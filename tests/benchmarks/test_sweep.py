import json
from types import SimpleNamespace

import numpy as np
import pytest
from vllm.benchmarks.datasets.utils import get_sampling_params

from benchmarks import sweep
from benchmarks.endpoint import find_endpoint
from benchmarks.sweep import Point
from tests.small import write_tokenizer
from tests.stand_in_server import stand_in

RESULT = {
    "num_prompts": 640,
    "completed": 640,
    "total_token_throughput": 10_000.0,
    "median_ttft_ms": 1500.0,
    "median_tpot_ms": 25.0,
}


def rows(report):
    return [line.split() for line in report.split("\n\n")[1].splitlines()[3:]]


@pytest.mark.parametrize("longest", [1, 5, 64, 1024, 8192])
def test_vllm_draws_the_lengths_that_inferencex_does(longest):
    mean, spread = sweep.mean_and_spread(longest)
    tokenizer = SimpleNamespace(num_special_tokens_to_add=lambda: 0, vocab_size=10)
    for drawn in get_sampling_params(np.random.default_rng(0), 50_000, spread, mean, mean, tokenizer)[:2]:
        assert drawn.max() == longest
        assert abs(drawn.min() - 0.8 * longest) <= 1


def test_the_default_sweep_sets_a_rate_per_chip_beside_each_published_one(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sweep, "measure", lambda *_: RESULT)
    with stand_in() as (url, _):
        sweep.main([url, "--out", str(tmp_path)])
    report = capsys.readouterr().out
    first, *_, last = table = rows(report)
    assert len(table) == 6
    assert first == ["8,192", "1,024", "64", "0", "1.5", "40.0", "2,500.0", "1,857", "2,337", "3,865", "3,707"]
    assert last == ["1,024", "8,192", "512", "0", "1.5", "40.0", "2,500.0", "2,281", "2,291", "1,686", "-"]
    assert "Others' published figures" in report


def test_a_scaled_down_point_is_compared_with_nothing():
    (row,) = rows(sweep.report({Point(64, 8, 64): RESULT}, model="small", chips=1))
    assert row[6:] == ["10,000.0", "-", "-", "-", "-"]


@pytest.mark.thorough
def test_one_failed_request_fails_the_sweep_and_withholds_the_rate(tmp_path, capfd):
    write_tokenizer(tmp_path)
    answers = iter(["warm", "warm", "a", None, "b", "c"])
    flags = ["--lengths", "40/10", "--concurrency", "2", "--rounds", "2", "--warm-up-rounds", "1"]
    with (
        stand_in(lambda _: next(answers), checkpoint=tmp_path) as (url, bodies),
        pytest.raises(SystemExit, match="1 of the requests failed"),
    ):
        sweep.main([url, *flags, "--out", str(tmp_path)])
    assert rows(capfd.readouterr().out) == [["40", "10", "2", "1", *"-" * 7]]
    assert len(bodies) == 6
    assert all(body["ignore_eos"] and body["temperature"] == 0 and 8 <= body["max_tokens"] <= 10 for body in bodies)
    assert RESULT.keys() <= json.loads((tmp_path / "in40-out10-concurrency2.json").read_text()).keys()


def test_a_short_context_is_refused_before_any_request(tmp_path):
    with stand_in(max_model_len=9215) as (url, bodies), pytest.raises(SystemExit, match="--max-model-len 9216"):
        sweep.main([url, "--out", str(tmp_path)])
    assert not bodies


@pytest.mark.parametrize(
    "flag", ["--lengths=8192", "--lengths=8k/1k", "--concurrency=0", "--chips=-4", "--warm-up-rounds=-1"]
)
def test_a_bad_flag_is_named(flag, capsys):
    with pytest.raises(SystemExit):
        sweep.parse(["unused", flag])
    assert flag.split("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_api_key_is_asked_for_and_sent(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with stand_in(key="sesame") as (url, _):
        with pytest.raises(SystemExit, match="Set OPENAI_API_KEY"):
            find_endpoint(url)
        monkeypatch.setenv("OPENAI_API_KEY", "sesame")
        assert find_endpoint(f"{url}/v1/").url == url


def test_a_wrong_url_gets_the_right_form():
    with stand_in() as (url, _):
        for wrong in (f"{url}/docs", url.removeprefix("http://")):
            with pytest.raises(SystemExit, match="http://HOST:PORT"):
                find_endpoint(wrong)
