"""Has the load tool make each run that is not stored yet."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from vllm_ironwood.pilot.client import CacheCounts, Client
from vllm_ironwood.pilot.prompts import Request
from vllm_ironwood.pilot.settings import Pilot
from vllm_ironwood.pilot.store import Outcome, Run, RunKey, Store
from vllm_ironwood.pilot.workload import Workload

WARM_UP_OUTPUT_TOKENS = 32


class Load(NamedTuple):
    """What the load tool found."""

    tool: str
    summary: dict[str, float]
    outcomes: list[Outcome]
    printed: str


def check_endpoint(client: Client, workload: Workload) -> str | None:
    """Fail now rather than hours later. Return the checkpoint that it serves."""
    checkpoint = client.checkpoint()
    for requests in (workload.requests(1), workload.questions):
        longest = max(requests, key=lambda request: len(str(request.messages)) / 4 + request.max_tokens)
        client.try_request(_afresh([longest])[0])
    if client.endpoint.metrics_url and not client.cache_counts():
        raise ValueError(
            f"{client} has no cache counters of vLLM's or SGLang's at its metrics_url; correct or remove it."
        )
    return checkpoint


@dataclass(frozen=True)
class Bench:
    tool: Callable[..., Load]  # `bench_serve`, which needs vLLM
    pilot: Pilot
    workload: Workload
    store: Store
    log: Path  # gets all that the tool prints

    def measure(self, client: Client, key: RunKey, *, checkpoint: str | None) -> None:
        level = key.level
        requests = self.workload.questions
        concurrency = level or self.pilot.concurrency[0]
        if level:
            requests = self.workload.requests(level)
            warm_up = [replace(one, max_tokens=min(one.max_tokens, WARM_UP_OUTPUT_TOKENS)) for one in requests[:level]]
            self._send(client, _afresh(warm_up), concurrency, title=f"warm-up for {level}")
            requests = _afresh(requests)
        before = client.cache_counts()
        load = self._send(client, requests, concurrency, title=key.title)
        after = client.cache_counts()
        cache = None
        if before and after and after >= before:  # a restart sets the counters back
            cache = CacheCounts(*(end - start for start, end in zip(before, after, strict=True)))
        run = Run(
            conditions=self.store.conditions(client.endpoint, level),
            repeat=key.repeat,
            finished=datetime.now(UTC).isoformat(timespec="seconds"),
            tool=load.tool,
            checkpoint=checkpoint,
            summary=load.summary,
            outcomes=[outcome.model_copy(update={"answer": None} if level else {}) for outcome in load.outcomes],
            short_answers=sum(
                request.exact and not outcome.error and outcome.output_tokens < request.max_tokens
                for request, outcome in zip(requests, load.outcomes, strict=True)
            ),
            cache_queried_tokens=cache.queried if cache else None,
            cache_hit_tokens=cache.hit if cache else None,
            cache_transferred_tokens=cache.transferred if cache else None,
        )
        self.store.save(key, run)

    def _send(self, client: Client, requests: Sequence[Request], concurrency: int, *, title: str) -> Load:
        load = self.tool(client, requests, concurrency=concurrency, goals=self.pilot.goals)
        with self.log.open("a", encoding="utf-8") as log:
            log.write(f"\n# {client.endpoint.name}: {title}\n{load.printed}")
        completed = [outcome for outcome in load.outcomes if not outcome.error]
        if not completed:
            raise OSError(
                f"{client} failed every request ({title}): {load.outcomes[0].error}\n"
                "Finished runs are saved. Repair it, or drop that level, and run the pilot again."
            )
        if not any(outcome.input_tokens for outcome in completed):
            raise ValueError(
                f"{client} ends its streams with no chunk of usage, so tokens cannot be counted; "
                "use a server or gateway that honours stream_options.include_usage."
            )
        return _with_truncated_streams_failed(load)


def _with_truncated_streams_failed(load: Load) -> Load:
    """The tool counts a stream as completed even if it closes before its last chunk, which has the usage."""
    failure = {"error": "The stream closed before its end"}
    outcomes = [one if one.error or one.input_tokens else one.model_copy(update=failure) for one in load.outcomes]
    fraction = sum(not outcome.error for outcome in outcomes) / load.summary["completed"]
    counts = {name: fraction * load.summary[name] for name in ("completed", "request_throughput")}
    return load._replace(outcomes=outcomes, summary=load.summary | counts)


def _afresh(requests: Sequence[Request]) -> list[Request]:
    """So that no run finds an earlier one's prompts in the cache, not even those of an attempt that was interrupted."""
    tag = f"{secrets.randbelow(10**8):08}"
    return [request.tagged(tag) for request in requests]
