"""InferenceX's sweep against a running server, through `vllm bench serve`, beside the figures that others published.

    python -m benchmarks.sweep http://localhost:8000

Exits with 1 if any request fails.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks.endpoint import Endpoint, find_endpoint
from vllm_ironwood.cli.plan_flags import positive
from vllm_ironwood.planning.published import PEER, PEER_LAYOUTS, SHORTEST_FRACTION, Point

# Total tokens/s per chip, from a summary of Google's July 2026 report.
GOOGLE = {Point(8192, 1024, 64): 3707, Point(1024, 8192, 64): 677}
PUBLISHERS = ("torchtpu DP 8", "torchtpu DP 4 x TP 2", "torchtpu TP 8", "Google")
LEGEND = """\
* Others' published figures, not measured here: total tokens/s per chip for Qwen3.5-397B-A17B-FP8 on one Ironwood host,
  from vllm-torchtpu's CI, and from a summary of Google's July 2026 report. InferenceX published 9,364 in September 2026
  for 8k in and 1k out, at 20 tokens/s per user."""

Result = dict[str, Any]


def mean_and_spread(longest: int) -> tuple[int, float]:
    """vLLM draws from mean x (1 - spread) to mean x (1 + spread), and rounds both outwards."""
    mean = round(longest * (1 + SHORTEST_FRACTION) / 2)
    return mean, max(longest - mean - 0.5, 0) / mean


def bench_flags(endpoint: Endpoint, point: Point, args: argparse.Namespace, saved: Path) -> list[str]:
    input_mean, input_spread = mean_and_spread(point.input_tokens)
    output_mean, output_spread = mean_and_spread(point.output_tokens)
    settings = {
        "base-url": endpoint.url,
        "model": endpoint.model,
        "tokenizer": args.tokenizer or endpoint.checkpoint,
        "dataset-name": "random",
        "random-input-len": input_mean,
        "random-output-len": output_mean,
        "random-range-ratio": json.dumps({"input": input_spread, "output": output_spread}),
        "seed": sum(point),  # so that a prefix cache gains nothing from the point before
        "temperature": 0,
        "max-concurrency": point.concurrency,
        "num-prompts": args.rounds * point.concurrency,
        "num-warmups": args.warm_up_rounds * point.concurrency,
        "result-dir": saved.parent,
        "result-filename": saved.name,
    }
    return ["--ignore-eos", "--save-result", *(f"--{name}={value}" for name, value in settings.items())]


def measure(endpoint: Endpoint, point: Point, args: argparse.Namespace) -> Result:
    saved = args.out / "in{}-out{}-concurrency{}.json".format(*point)
    saved.unlink(missing_ok=True)
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "serve"]
    if subprocess.run([*command, *bench_flags(endpoint, point, args, saved)], stdout=sys.stderr).returncode:
        raise SystemExit(
            f"vllm bench serve stopped with the error above. If it found no tokenizer at {endpoint.checkpoint}, "
            "pass --tokenizer."
        )
    return json.loads(saved.read_text())


def failures(result: Result) -> int:
    return result["num_prompts"] - result["completed"]


def report(results: dict[Point, Result], *, model: str, chips: int) -> str:
    rows = []
    for point, result in results.items():
        ours: list[float | None] = [None] * 3  # a run that lost requests has no rate worth comparing
        if not failures(result):
            per_user = 1e3 / result["median_tpot_ms"] if result["median_tpot_ms"] else None
            ours = [result["median_ttft_ms"] / 1e3, per_user, result["total_token_throughput"] / chips]
        published = *PEER.get(point, [None] * len(PEER_LAYOUTS)), GOOGLE.get(point)
        rows.append([*point, failures(result), *ours, *published])
    headers = ["in", "out", "concurrent", "failed", "first\ntoken, s", "tokens/s\nper user", "total tokens/s\nper chip"]
    headers += [name.replace(" ", "\n", 1) + " *" for name in PUBLISHERS]
    table = tabulate(rows, headers, floatfmt=",.1f", intfmt=",", missingval="-")
    return f"{model}, with --chips {chips}\n\n{table}\n\n{LEGEND}"


def lengths(text: str) -> tuple[int, int]:
    if text.count("/") != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not IN/OUT, as in 8192/1024")
    input_tokens, output_tokens = map(positive, text.split("/"))
    return input_tokens, output_tokens


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("url", help="the server, as http://HOST:PORT")
    add("--chips", type=positive, default=4, help="the server's chips, of two devices each (default: 4, one host)")
    add("--lengths", type=lengths, nargs="+", default=[(8192, 1024), (1024, 8192)], metavar="IN/OUT")
    add("--concurrency", type=positive, nargs="+", default=[64, 256, 512], metavar="REQUESTS")
    add("--rounds", type=positive, default=10, help="timed requests, as a multiple of the concurrency (default: 10)")
    add("--warm-up-rounds", type=int, default=2, help="untimed ones before them (default: 2)")
    add("--tokenizer", help="a folder or hub name (default: the one that the server loaded)")
    add("--out", type=Path, default=Path("build/sweep"), help="the folder for vLLM's results (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.warm_up_rounds < 0:
        parser.error("--warm-up-rounds must be 0 or more")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written: {error}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    endpoint = find_endpoint(args.url)
    if (longest := max(map(sum, args.lengths))) > endpoint.max_model_len:
        raise SystemExit(
            f"The server takes {endpoint.max_model_len} tokens per request. "
            f"Start it with --max-model-len {longest}, or pass shorter --lengths."
        )
    results = {}
    try:
        for point in (Point(*pair, concurrency) for pair in args.lengths for concurrency in args.concurrency):
            results[point] = measure(endpoint, point, args)
    finally:
        if results:  # an interrupted sweep still shows the points that it finished
            print(report(results, model=endpoint.model, chips=args.chips))
    if failed := sum(map(failures, results.values())):
        raise SystemExit(f"{failed} of the requests failed. vLLM's output above and the server's log give the reasons.")


if __name__ == "__main__":
    main()
