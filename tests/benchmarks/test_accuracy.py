"""The tests that run lm-eval need the `accuracy` extra. Every question here is generated."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks import accuracy
from tests.stand_in_server import stand_in

ROOT = Path(__file__).parents[2]
SUMS = ["--task", str(ROOT / "benchmarks/tasks/sums.yaml")]
needs_lm_eval = pytest.mark.skipif(find_spec("lm_eval") is None, reason="needs the accuracy extra")


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    return lambda url, *flags: accuracy.main([url, "--out", str(tmp_path), "--concurrency", "4", *flags])


def rows(capsys):
    return [line.split() for line in capsys.readouterr().out.split("---\n")[-1].splitlines()]


def add(body):
    return sum(map(int, re.search(r"(\d+) \+ (\d+)", body["messages"][-1]["content"]).groups()))


def results(exam, value):
    figures = {"alias": exam.task, exam.metric: value, exam.metric.replace(",", "_stderr,"): 0.01}
    return {"results": {exam.task: figures}, "samples": {exam.task: [{"doc_id": 0, "resps": [["text"]]}]}}


@pytest.mark.parametrize(
    ("gsm8k", "mmlu_pro", "missed"),
    [(0.9399, 0.82, "gsm8k"), (0.94, 0.8199, "mmlu_pro"), (1, float("nan"), "mmlu_pro")],
)
def test_each_published_gate_is_held(run, monkeypatch, capsys, gsm8k, mmlu_pro, missed):
    values = {"gsm8k": gsm8k, "mmlu_pro": mmlu_pro}
    monkeypatch.setattr(accuracy, "find_spec", lambda name: name)
    monkeypatch.setattr(accuracy, "evaluate", lambda _, exam, **__: results(exam, values[exam.task]))
    with stand_in() as (url, _), pytest.raises(SystemExit, match=rf"Below the gate: {missed}\."):
        run(url)
    assert {row[0]: row[-1] for row in rows(capsys)} == dict.fromkeys(values, "passed") | {missed: "MISSED"}


def test_a_short_context_and_a_missing_extra_name_their_remedies(run, monkeypatch):
    monkeypatch.setattr(accuracy, "find_spec", lambda name: None)
    with stand_in(max_model_len=4096) as (url, _):
        with pytest.raises(SystemExit, match="--max-model-len"):
            run(url)
        with pytest.raises(SystemExit, match=r"\.\[accuracy\]"):
            run(url, "--max-tokens", "64")


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--task", "gsm9k"], "gsm8k, mmlu_pro or an existing"),
        (SUMS, "give it one with --gate"),
        (["--gate", "0.5"], "name it with --task"),
        (["--task", "gsm8k", "--gate", "94"], "from 0 to 1"),
    ],
)
def test_bad_flags_name_the_remedy(flags, remedy, capsys):
    with pytest.raises(SystemExit):
        accuracy.parse(["unused", *flags])
    assert remedy in capsys.readouterr().err


@needs_lm_eval
def test_a_task_file_is_scored_by_its_answers(run, capsys):
    with stand_in(lambda body: {11: "", 21: "It is 22."}.get(add(body), f"It is {add(body)}.")) as (url, _):
        run(url, *SUMS, "--gate", "0.75")
    ((task, questions, empty, score, *_, verdict),) = rows(capsys)
    assert (task, questions, empty, score, verdict) == ("generated_sums", "8", "1", "0.7500", "passed")


@needs_lm_eval
@pytest.mark.parametrize("concurrency", ["1", "4"])
def test_one_failed_request_leaves_no_score(run, concurrency):
    answers = iter([None])
    with stand_in(lambda _: next(answers, "0")) as (url, _), pytest.raises(SystemExit, match=r"no score.*500"):
        run(url, *SUMS, "--gate", "0", "--concurrency", concurrency)


@needs_lm_eval
def test_lm_evals_own_gsm8k_and_mmlu_pro_read_a_chat_models_answers(run, monkeypatch, capsys):
    import datasets
    import lm_eval

    subjects = [
        path.stem.removeprefix("mmlu_pro_").replace("_", " ")
        for path in Path(lm_eval.__file__).parent.glob("tasks/mmlu_pro/mmlu_pro_*.yaml")
    ]
    sums = [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(6)]
    choice = {"question": "1 + 1?", "options": ["1", "2"], "answer": "B", "cot_content": "A: The answer is (B)."}
    choices = [choice | {"category": subject} for subject in subjects for _ in range(5)]

    def load_dataset(path, **_):
        split = datasets.Dataset.from_list(sums if "gsm8k" in path else choices)
        return datasets.DatasetDict(train=split, validation=split, test=split)

    def answer(body):
        if body["chat_template_kwargs"]["enable_thinking"]:
            return f"Perhaps #### 99</think>#### {add(body)}"
        return "The answer is (B)."

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    with stand_in(answer) as (url, bodies):
        run(url, "--limit", "2")
    assert [row[:4] for row in rows(capsys)] == [["gsm8k", "2", "0", "1.0000"], ["mmlu_pro", "28", "0", "1.0000"]]
    assert {(body["max_tokens"], *body["stop"]) for body in bodies} == {(5120, "<|im_end|>"), (2048, "Question:")}
