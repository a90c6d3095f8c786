"""`ironwood pilot` with the real load tool, against stand-in servers."""

import contextlib
import csv
import hashlib
import json
import os
import re
import shutil
import socket
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import pytest

from tests.pilot.endpoints import (
    decode_server_counters,
    endpoint,
    older_vllm_counters,
    recall,
    serving,
    sglang_counters,
    stock_decode_server_counters,
    vllm_counters,
    write_pilot,
)
from vllm_ironwood.cli.main import main
from vllm_ironwood.pilot.client import Client
from vllm_ironwood.pilot.settings import Endpoint
from vllm_ironwood.plugin.internals import bench_serve

STORED = Path(__file__).parent / "stored_v1"
EARLIER_DIGEST = "d19faa9d4eaf"  # of the 100 questions that were always generated, with max_tokens 32
ALMOST_FREE = {"conservative": 1e-30, "optimistic": 1e-30}  # so that no verdict here hangs on a timing


@pytest.fixture(autouse=True)
def own_environment():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def old():
    with serving() as served:
        yield served


@pytest.fixture
def new():
    with serving() as served:
        yield served


def pilot(path, *flags, plots=False):
    """Drawing takes most of a small pilot's time."""
    blank = mock.patch.multiple("vllm_ironwood.pilot.report", cost_plot=lambda _: "", latency_plot=lambda _: "")
    with contextlib.nullcontext() if plots else blank:
        return main(["pilot", str(path), "--out", str(path.parent / "out"), *flags])


def both(folder, old, new, **settings):
    return write_pilot(folder, endpoint("old", old.url), endpoint("new", new.url, price=ALMOST_FREE), **settings)


def report(folder):
    return json.loads((folder / "out/report.json").read_text())


def rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_the_figures_are_those_that_the_load_tool_prints_and_the_server_counts(tmp_path, old, new):
    agents = {"kind": "agents", "shared_tokens": 80, "turns": 3, "turn_tokens": 16, "output_tokens": 8, "sub_agents": 2}
    assert pilot(both(tmp_path, old, new, workload=agents, concurrency=[2])) == 5
    level = report(tmp_path)["levels"][-1]
    table = (tmp_path / "out/load-tool.log").read_text().partition("# new: 2 at once")[2]
    printed = {name: float(value) for name, value in re.findall(r"^(.+): +([\d.]+) *$", table, re.MULTILINE)}
    ours = {
        "Successful requests": level["requests"],
        "Request goodput (req/s)": level["share_within_goals"] * level["requests_per_second"],
        "Median TTFT (ms)": 1e3 * level["first_token_seconds"]["p50"],
        "P90 ITL (ms)": 1e3 * level["inter_token_seconds"]["p90"],
        "P99 E2EL (ms)": 1e3 * level["end_to_end_seconds"]["p99"],
        "Median TPOT (ms)": 1e3 / level["tokens_per_second_per_user"],
    }
    assert ours == pytest.approx({name: printed[name] for name in ours}, abs=0.0051)
    count = 4 * 3 + 2  # four conversations, one of them with a burst
    sent = sum(map(len, new.prompts[-count:]))
    assert (level["requests"], level["mean_output_tokens"]) == (count, 8)
    assert level["total_tokens_per_second"] == pytest.approx((sent / count + 8) * level["requests_per_second"])
    assert level["cache_hit_rate"] == pytest.approx(sum(new.hits[-count:]) / sent)
    assert new.hits[-count] == 0, "the warm-up left the level nothing in the cache"
    assert sorted(words[1:] for words in old.prompts[-count:]) == sorted(words[1:] for words in new.prompts[-count:])
    assert float(rows(tmp_path / "out/levels.csv")[-1]["end_to_end_seconds_p99"]) == level["end_to_end_seconds"]["p99"]


def test_an_interrupted_pilot_measures_only_what_is_left(tmp_path, old, new, capsys):
    path = both(tmp_path, old, new, concurrency=[2], repeats=2)
    real = bench_serve.bench_serve

    def interrupted(client, requests, **settings):
        if len(list((tmp_path / "out/runs").iterdir())) == 5 and len(requests) == 6:
            raise KeyboardInterrupt
        return real(client, requests, **settings)

    with mock.patch.object(bench_serve, "bench_serve", interrupted):
        assert pilot(path) == 130
    assert "5 of 6 runs saved" in capsys.readouterr().err
    saved = {file: file.read_bytes() for file in (tmp_path / "out/runs").iterdir()}
    old.bodies.clear()
    new.bodies.clear()
    assert pilot(path) == 0
    assert (len(old.bodies), len(new.bodies)) == (2 + 2 + 6, 0)  # checks, warm-up, level; it goes last in repeat 2
    assert len(saved) == 5 and all(file.read_bytes() == content for file, content in saved.items())


def test_a_repeat_sends_the_same_prompts_and_finds_none_of_them_in_the_cache(tmp_path, old, new):
    assert pilot(both(tmp_path, old, new, concurrency=[1], repeats=2)) == 0
    first = slice(-7, -4)
    second = slice(-3, None)  # after another warm-up
    assert [words[1:] for words in new.prompts[first]] == [words[1:] for words in new.prompts[second]]
    assert new.hits[first] == new.hits[second] and new.hits[second][0] == 0


def test_failures_count_against_the_budget_and_a_trace_arrives_as_written(tmp_path, old, new):
    tools = [{"type": "function", "function": {"name": "LookUp"}}]
    lines = [{"prompt": "Hello", "tools": tools, "temperature": 0.5}, {"prompt": "Hi", "output_tokens": 3}]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, [*lines, {"prompt": "Bad", "max_tokens": 7}])))
    new.answer = lambda body: None if body["max_completion_tokens"] == 7 else recall(body)
    assert pilot(both(tmp_path, old, new, workload={"kind": "trace", "path": "trace.jsonl"}, concurrency=[1])) == 5
    found = report(tmp_path)
    assert [(one["errors"], one["share_within_goals"]) for one in found["levels"]] == [(0, 1), (1, 2 / 3)]
    assert [one["acceptable"] for one in found["levels"]] == [True, False]
    assert any("new failed 1 of 3 requests at concurrency 1" in warning for warning in found["warnings"])
    first, second, _ = new.bodies[-3:]
    assert (first["tools"], first["temperature"], first.get("ignore_eos")) == (tools, 0.5, None)
    assert (second["max_completion_tokens"], second["ignore_eos"], second["temperature"]) == (3, True, 0)


def test_a_key_goes_only_to_its_endpoint_and_into_no_file(tmp_path, old, capsys):
    os.environ.update(NEW_KEY="sesame\n", OPENAI_API_KEY="unrelated")
    with serving(key="sesame", answer=lambda body: None if "Ben" in str(body["messages"])[:40] else "sesame") as new:
        endpoints = endpoint("old", old.url), endpoint("new", new.url, api_key_env="NEW_KEY")
        path = write_pilot(tmp_path, *endpoints, concurrency=[1])
        (tmp_path / "questions.jsonl").write_text('{"prompt": "Ben"}\n{"prompt": "A longer one", "expected": "noted"}')
        assert pilot(path) == 5
    assert (old.keys_seen, new.keys_seen) == ({None}, {"Bearer sesame"})
    written = "".join(file.read_text() for file in (tmp_path / "out").rglob("*.*")) + "".join(capsys.readouterr())
    assert "Broken for Bearer [API key]" in written and "sesame" not in written


def test_names_and_prompts_stay_text(tmp_path, old, new):
    name = "=<script>$x^$</script> | 新"
    prompt = '@SUM(1) <img src="x">'
    new.answer = lambda _: "-1 <b>bold</b>"
    path = write_pilot(tmp_path, endpoint("../old", old.url), endpoint(name, new.url), name=name, concurrency=[1])
    (tmp_path / "questions.jsonl").write_text(json.dumps({"prompt": prompt, "expected": "noted"}))
    assert pilot(path, plots=True) == 5
    texts = []
    tags = []
    page = HTMLParser()
    page.handle_data = texts.append
    page.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    page.feed((tmp_path / "out/report.html").read_text())
    assert {name, prompt, "-1 <b>bold</b>"} <= set(texts)
    assert "script" not in dict(tags)
    sources = [value for _, attributes in tags for key, value in attributes.items() if key in ("src", "href")]
    assert [source[:18] for source in sources] == ["data:image/svg+xml"] * 2
    answer = rows(tmp_path / "out/answers.csv")[-1]
    assert (answer["endpoint"], answer["prompt"], answer["text"]) == (f"'{name}", f"'{prompt}", "'-1 <b>bold</b>")
    assert rows(tmp_path / "out/levels.csv")[-1]["endpoint"] == f"'{name}"
    assert len(list((tmp_path / "out/runs").iterdir())) == 4


@pytest.mark.parametrize(
    ("server", "settings", "message"),
    [
        ({}, {"model": "other"}, "has no model 'other'; choose from stand-in"),
        ({"key": "sesame"}, {}, "wants a valid API key; name its variable in api_key_env"),
        ({}, {"api_key_env": "UNSET_KEY"}, "from UNSET_KEY, which is not set"),
        ({"longest": 20}, {}, "The context holds 20 tokens"),
        ({"counters": None}, {"metrics_url": "/metrics"}, "no cache counters"),
    ],
)
def test_an_unfit_endpoint_is_named_before_any_load(tmp_path, old, capsys, server, settings, message):
    with serving(**server) as new:
        settings = {key: new.url + value if key == "metrics_url" else value for key, value in settings.items()}
        assert pilot(write_pilot(tmp_path, endpoint("old", old.url), endpoint("new", new.url, **settings))) == 1
    error = capsys.readouterr().err
    assert "Endpoint 'new'" in error and message in error
    assert not (tmp_path / "out").exists()


def test_a_dead_endpoint_is_named(tmp_path, old, capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        assert pilot(write_pilot(tmp_path, endpoint("old", old.url), endpoint("new", url))) == 1
    assert f"Endpoint 'new' at {url} does not answer" in capsys.readouterr().err


def test_an_endpoint_that_dies_leaves_the_finished_runs_and_no_old_verdict(tmp_path, old, new, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.json").write_text('{"decision": "go"}')
    new.answer = lambda body: None if len(new.bodies) > 4 else recall(body)
    assert pilot(both(tmp_path, old, new)) == 1
    assert f"Endpoint 'new' at {new.url} failed every request" in capsys.readouterr().err
    assert len(list((tmp_path / "out/runs").iterdir())) == 3
    assert not (tmp_path / "out/report.json").exists()


def test_a_stream_that_closes_early_is_one_error(tmp_path, old, new):
    new.cut = 6  # after two checks, two questions and a warm-up
    pilot(both(tmp_path, old, new, concurrency=[1]))
    level = report(tmp_path)["levels"][-1]
    assert (level["errors"], level["mean_input_tokens"]) == (1, report(tmp_path)["levels"][0]["mean_input_tokens"])


@pytest.mark.parametrize(
    ("chunks", "goals", "seconds"), [(0, {"first_token_seconds": 1}, 2), (3, {"end_to_end_seconds": 2.5}, 2.5)]
)
def test_a_stream_that_falls_silent_is_one_error_once_no_goal_can_be_met(tmp_path, old, new, chunks, goals, seconds):
    new.stalled = {6: chunks}
    with mock.patch.object(bench_serve, "PREFILL_SECONDS", 2):
        assert pilot(both(tmp_path, old, new, concurrency=[1], goals=goals)) == 5
    expected = f"new failed 1 of 3 requests at concurrency 1, most often with: The server sent nothing for {seconds} s"
    assert expected in report(tmp_path)["warnings"]


@pytest.mark.parametrize(
    ("counters", "transferred"),
    [(vllm_counters, 20), (decode_server_counters, 100), (older_vllm_counters, 0), (sglang_counters, 0)],
)
def test_only_tokens_that_came_from_a_cache_count_as_hits(counters, transferred):
    with serving(counters=counters, prompts=[["word"] * 100], hits=[40]) as served:
        assert Client.of(Endpoint.model_validate(endpoint("new", served.url))).cache_counts() == (100, 40, transferred)


def test_only_a_decode_server_that_counts_every_transfer_as_a_hit_gets_a_warning(tmp_path, old, new):
    old.counters = decode_server_counters
    new.counters = stock_decode_server_counters
    pilot(both(tmp_path, old, new, concurrency=[1]))
    found = report(tmp_path)
    right = sum(old.hits[-3:]) / sum(map(len, old.prompts[-3:]))
    assert [level["cache_hit_rate"] for level in found["levels"]] == pytest.approx([right, 1])
    assert [warning[:3] for warning in found["warnings"] if "decode server" in warning] == ["new"]


def test_a_server_that_counts_no_tokens_is_refused(tmp_path, old, new, capsys):
    new.with_usage = False
    assert pilot(both(tmp_path, old, new)) == 1
    assert "include_usage" in capsys.readouterr().err


@pytest.fixture
def stored(tmp_path):
    """Runs of format version 1, from two real servers. No test here may reach for those."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    with mock.patch("requests.request", side_effect=LookupError("measuring")):
        yield tmp_path / "pilot.toml"


def edit(path, before, after):
    assert before in path.read_text()
    path.write_text(path.read_text().replace(before, after))


def test_runs_of_version_1_still_open(stored, capsys):
    assert pilot(stored, "--json") == 5
    found = json.loads(capsys.readouterr().out)
    assert found == report(stored.parent)
    assert [(level["endpoint"], level["requests"]) for level in found["levels"]] == [("Today", 4), ("Candidate", 4)]
    assert [level["requests_per_second"] for level in found["levels"]] == pytest.approx([10.64, 9.98], abs=0.005)
    assert [scores["accuracy"] for scores in found["quality"]] == [1, 1]
    assert [verdict["saving"] for verdict in found["verdicts"]] == pytest.approx([-0.599, -0.279], abs=0.0005)


def test_a_single_run_has_intervals_only_for_its_fractions_and_is_not_a_go_at_any_price(stored, capsys):
    edit(stored, "12.00, optimistic = 5.40", "0.1, optimistic = 0.1")
    assert pilot(stored) == 5
    found = report(stored.parent)
    known = {name for level in found["levels"] for name, interval in level["intervals"].items() if interval}
    assert known == {"error_share", "share_within_goals"}
    assert [verdict["saving_interval"] for verdict in found["verdicts"]] == [None, None]
    assert rows(stored.parent / "out/levels.csv")[0]["requests_per_second_low"] == ""
    assert "set repeats to 6" in capsys.readouterr().out


@pytest.fixture
def stored_100(stored):
    """As it would be with generated questions, when there were always 100."""
    edit(stored, 'path = "questions.jsonl"\n', "")
    for file in list(stored.parent.glob("out/runs/*-quality-*")):
        run = json.loads(file.read_text())
        run["conditions"]["questions"] = EARLIER_DIGEST
        run["outcomes"] = run["outcomes"][:1] * 100
        name = hashlib.sha256(json.dumps(run["conditions"], sort_keys=True).encode()).hexdigest()[:12]
        file.with_stem(file.stem[:-12] + name).write_text(json.dumps(run))
    return stored


def test_runs_of_100_generated_questions_still_open_until_the_file_asks_for_more(stored_100, capsys):
    pilot(stored_100)
    assert len(rows(stored_100.parent / "out/answers.csv")) == 2 * 100
    assert "set quality.generated_questions to ask more" in capsys.readouterr().err
    edit(stored_100, "[quality]", "[quality]\ngenerated_questions = 101")
    with mock.patch("vllm_ironwood.cli.pilot._measure", side_effect=KeyboardInterrupt) as measure:
        assert pilot(stored_100) == 130
    assert [key.level for key in measure.call_args.args[0]] == [None, None]


def test_runs_of_version_1_are_the_first_of_more_repeats(stored):
    edit(stored, "concurrency = [2]", "concurrency = [2]\nrepeats = 3")
    with mock.patch("vllm_ironwood.cli.pilot._measure", side_effect=KeyboardInterrupt) as measure:
        assert pilot(stored) == 130
    asked = [(key.endpoint.name, key.repeat) for key in measure.call_args.args[0]]
    assert asked == [("Candidate", 2), ("Today", 2), ("Today", 3), ("Candidate", 3)]


def test_a_pilot_that_was_interrupted_after_one_repeat_is_not_taken_for_finished(stored):
    for file in stored.parent.glob("out/runs/*"):
        edit(file, '"finished"', '"repeat": 1, "finished"')
    with pytest.raises(LookupError, match="measuring"):
        pilot(stored)


@pytest.fixture
def repeated(stored):
    """The stored runs, with five more repeats of each that are up to 4% faster or slower."""
    for file in list(stored.parent.glob("out/runs/*-2-*")):
        for repeat, factor in enumerate([0.96, 0.98, 1, 1 / 0.98, 1 / 0.96], 2):
            run = json.loads(file.read_text()) | {"repeat": repeat}
            run["summary"] |= {name: factor * value for name, value in run["summary"].items() if "throughput" in name}
            file.with_stem(f"{file.stem}-repeat-{repeat}").write_text(json.dumps(run))
    return stored


@pytest.mark.parametrize(
    ("prices", "code"),
    [("0.1, optimistic = 0.1", 0), ("99, optimistic = 0.1", 3), ("99, optimistic = 9", 4), ("7.4, optimistic = 1", 5)],
)
def test_new_prices_judge_the_stored_runs_again(repeated, prices, code):
    edit(repeated, "12.00, optimistic = 5.40", prices)
    assert pilot(repeated) == code


def test_every_report_gives_the_same_interval(repeated, capsys):
    assert pilot(repeated) == 4
    # The logarithms have a standard deviation of 0.02882, and 2.571 x that / sqrt(6) is 0.03025.
    ends = {"low": 385.549 / 1.03071, "high": 385.549 * 1.03071}
    name = "total_tokens_per_second_per_chip"
    assert report(repeated.parent)["levels"][0]["intervals"][name] == pytest.approx(ends, rel=1e-4)
    row = rows(repeated.parent / "out/levels.csv")[0]
    assert {end: float(row[f"{name}_{end}"]) for end in ends} == pytest.approx(ends, rel=1e-4)
    assert "386 (374 to 397)" in capsys.readouterr().out
    assert "386 <small>(374 to 397)</small>" in (repeated.parent / "out/report.html").read_text()


def test_stored_repeats_that_are_left_out_are_mentioned(repeated, capsys):
    edit(repeated, "concurrency = [2]", "concurrency = [2]\nrepeats = 3")
    pilot(repeated)
    assert "after the first 3 are left out" in capsys.readouterr().err
    assert [level["requests"] for level in report(repeated.parent)["levels"]] == [12, 12]


@pytest.mark.parametrize(
    ("file", "before", "after"),
    [("pilot.toml", "FP8 pages", "4-bit pages"), ("trace.jsonl", "goats", "hens"), ("questions.jsonl", "Omar", "Leo")],
)
def test_a_stored_run_is_not_used_for_other_conditions(stored, file, before, after):
    edit(stored.with_name(file), before, after)
    with pytest.raises(LookupError, match="measuring"):
        pilot(stored)


@pytest.mark.parametrize(
    ("after", "message"), [('"format_version": 2', "has format version 2"), ('"format_', "is damaged")]
)
def test_a_run_that_cannot_be_read_is_named_and_kept(stored, capsys, after, message):
    file = next(stored.parent.glob("out/runs/today-2-*"))
    edit(file, '"format_version": 1', after)
    assert pilot(stored) == 1
    assert f"{file} {message}" in capsys.readouterr().err and after in file.read_text()
