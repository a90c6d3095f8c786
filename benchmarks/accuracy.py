"""GSM8K and MMLU-Pro against a running server, through lm-eval, held to the gates that others use for the 397B.

    python -m benchmarks.accuracy http://localhost:8000

Exits with 1 if a gate is missed or any request fails.
"""

import argparse
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.endpoint import Endpoint, find_endpoint
from vllm_ironwood.cli.plan_flags import positive

REQUEST_SECONDS = 1800


@dataclass(frozen=True)
class Exam:
    task: str  # lm-eval's name for it, or a task file
    gate: float
    max_tokens: int = 2048
    thinking: bool = False
    limit: int | None = None  # questions per subject
    metric: str | None = None  # as "metric,filter"; a task that has only one need not say
    instruction: str | None = None
    stop: str | None = None  # in place of the task's own stop strings


EXAMS = {
    # As InferenceX runs it. A model that thinks may repeat "Question:", where the stock task would stop it.
    "gsm8k": Exam(
        "gsm8k",
        gate=0.94,
        max_tokens=5120,
        thinking=True,
        metric="exact_match,strict-match",
        instruction="Finish with a line that holds only #### and the number, as in: #### 42",
        stop="<|im_end|>",
    ),
    # As vllm-torchtpu's CI runs it.
    "mmlu_pro": Exam("mmlu_pro", gate=0.82, limit=100, metric="exact_match,custom-extract"),
}

Results = dict[str, Any]


@dataclass(frozen=True)
class Score:
    task: str
    questions: int
    empty_answers: int
    value: float
    standard_error: float | str  # lm-eval's is "N/A" for one question
    gate: float

    @property
    def passed(self) -> bool:
        return self.value >= self.gate


def evaluate(endpoint: Endpoint, exam: Exam, *, concurrency: int) -> Results:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or datasets reports each load, even of a local file
    from aiohttp import ClientError
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    client = {
        "model": endpoint.model,
        "base_url": f"{endpoint.url}/v1/chat/completions",
        "num_concurrent": concurrency,
        "max_retries": 1,  # counts attempts: a second one would hide a failure
        "timeout": REQUEST_SECONDS,
        "think_end_token": "</think>",  # for a server with no reasoning parser
    }
    generation = {"max_gen_toks": exam.max_tokens, "chat_template_kwargs": {"enable_thinking": exam.thinking}}
    try:
        return simple_evaluate(
            model="local-chat-completions",
            model_args=client,
            tasks=[exam.task],
            task_manager=TaskManager(include_defaults=exam.task in EXAMS),
            limit=exam.limit,
            apply_chat_template=True,
            system_instruction=exam.instruction,
            gen_kwargs=generation | ({"until": [exam.stop]} if exam.stop else {}),
            torch_random_seed=None,
        )
    except (ClientError, OSError) as error:
        raise SystemExit(
            f"{exam.task} has no score, since a request or its data failed: {type(error).__name__}: {error}\n"
            "Check the server's log, and that this machine can read the task's data."
        ) from error


def score(exam: Exam, results: Results) -> Score:
    name, figures = next(iter((results.get("groups") or results["results"]).items()))
    metrics = [key for key in figures if "," in key and "_stderr," not in key]
    metric = exam.metric or (metrics[0] if len(metrics) == 1 else None)
    if metric not in metrics:
        raise SystemExit(f"{name} reports {' and '.join(metrics)}. Choose one with --metric.")
    # A question is listed once for each filter.
    answers = {
        (task, sample["doc_id"]): sample["resps"][0][0]
        for task, samples in results["samples"].items()
        for sample in samples
    }
    empty = sum(not answer.strip() for answer in answers.values())
    return Score(name, len(answers), empty, figures[metric], figures[metric.replace(",", "_stderr,", 1)], exam.gate)


def report(scores: Sequence[Score], *, model: str) -> str:
    rows = [[*vars(score).values(), "passed" if score.passed else "MISSED"] for score in scores]
    headers = ("task", "questions", "empty answers", "score", "standard error", "gate", "")
    return f"{model}\n\n{tabulate(rows, headers, floatfmt='.4f')}"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("url", help="the server, as http://HOST:PORT")
    add("--task", help="only gsm8k, only mmlu_pro, or an lm-eval task file of type generate_until")
    add("--gate", type=float, help="the lowest score that passes --task; a task file needs one")
    add("--metric", help="the figure of --task to judge, as METRIC,FILTER")
    add("--limit", type=positive, help="questions per subject (default: all of GSM8K's, 100 of MMLU-Pro's)")
    add("--max-tokens", type=positive, help="per answer (default: 5120 for GSM8K, otherwise 2048)")
    add("--concurrency", type=positive, default=256, help="requests at once (default: %(default)s)")
    add("--out", type=Path, default=Path("build/accuracy"), help="the folder for every answer (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.task is None and (args.gate is not None or args.metric):
        parser.error("--gate and --metric belong to one task; name it with --task")
    if args.task not in (None, *EXAMS):
        if not (args.task.endswith(".yaml") and Path(args.task).is_file()):
            parser.error(f"--task must be {', '.join(EXAMS)} or an existing .yaml file, not {args.task!r}")
        if args.gate is None:
            parser.error("a task file has no published gate; give it one with --gate")
    if args.gate is not None and not 0 <= args.gate <= 1:
        parser.error("--gate must be from 0 to 1")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written: {error}")
    return args


def chosen_exams(args: argparse.Namespace) -> list[Exam]:
    exams = [EXAMS.get(args.task) or Exam(args.task, args.gate)] if args.task else EXAMS.values()
    changes = {name: getattr(args, name) for name in ("gate", "metric", "limit", "max_tokens")}
    return [replace(exam, **{name: value for name, value in changes.items() if value is not None}) for exam in exams]


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    exams = chosen_exams(args)
    endpoint = find_endpoint(args.url)
    if (longest := max(exam.max_tokens for exam in exams)) >= endpoint.max_model_len:
        raise SystemExit(
            f"The server's {endpoint.max_model_len} tokens per request leave no room for a question beside an answer "
            f"of {longest}. Raise its --max-model-len, or lower --max-tokens."
        )
    if find_spec("lm_eval") is None:
        raise SystemExit("lm-eval is not installed. Run: pip install -c constraints.txt '.[accuracy]'")
    scores = []
    try:
        for exam in exams:
            saved = args.out / f"{Path(exam.task).stem}.json"
            saved.unlink(missing_ok=True)
            results = evaluate(endpoint, exam, concurrency=args.concurrency)
            saved.write_text(json.dumps(results, default=str))
            scores.append(score(exam, results))
    finally:
        if scores:  # a failure in the second task does not cost the first one's score
            print(report(scores, model=endpoint.model))
    if missed := [score.task for score in scores if not score.passed]:
        raise SystemExit(f"Below the gate: {', '.join(missed)}. The answers are in {args.out}.")


if __name__ == "__main__":
    main()
