"""Merges the ranks' outputs and statistics, so that clients and Prometheus see one engine."""

import dataclasses
import itertools
import operator
from collections import Counter, defaultdict
from typing import Any

import numpy as np
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import LogprobsLists


def merge_outputs(ranks: list[dict[int, EngineCoreOutputs]], *, stats_client: int = 0) -> dict[int, EngineCoreOutputs]:
    """Each rank's outputs are keyed by API server.

    The statistics always go to the same one. Two could record theirs out of order, and leave a gauge stale when idle.
    """
    by_client: dict[int, list[EngineCoreOutputs]] = defaultdict(list)
    for outputs in ranks:
        for client, own in outputs.items():
            if own.outputs or own.finished_requests:
                by_client[client].append(own)
    merged = {client: _concatenate(parts) for client, parts in by_client.items()}
    if stats := merge_stats([own.scheduler_stats for outputs in ranks for own in outputs.values()]):
        merged.setdefault(stats_client, EngineCoreOutputs()).scheduler_stats = stats
    return merged


def _concatenate(parts: list[EngineCoreOutputs]) -> EngineCoreOutputs:
    return EngineCoreOutputs(
        outputs=list(itertools.chain.from_iterable(part.outputs for part in parts)),
        finished_requests={name for part in parts for name in part.finished_requests or ()} or None,
        packed_logprobs=_concatenate_logprobs(parts),
    )


def _concatenate_logprobs(parts: list[EngineCoreOutputs]) -> LogprobsLists | None:
    """An output's position gives its first token. Outputs added after the stock scheduler's have none."""
    arrays = [part.packed_logprobs[:3] for part in parts if part.packed_logprobs]
    if not arrays:
        return None
    starts: list[int] = []
    tokens = 0
    for part in parts:
        end = len(starts) + len(part.outputs)
        if packed := part.packed_logprobs:
            starts += [tokens + start for start in packed.cu_num_generated_tokens]
            tokens += len(packed.logprobs)
        starts += [tokens] * (end - len(starts))
    return LogprobsLists(*map(np.concatenate, zip(*arrays, strict=True)), starts)


def merge_stats(ranks: list[SchedulerStats | None]) -> SchedulerStats | None:
    """Counts add up, and the cache usage is the ranks' mean."""
    stats = [rank for rank in ranks if rank]
    if not stats:
        return None
    return SchedulerStats(
        num_running_reqs=sum(rank.num_running_reqs for rank in stats),
        num_waiting_reqs=sum(rank.num_waiting_reqs for rank in stats),
        num_skipped_waiting_reqs=sum(rank.num_skipped_waiting_reqs for rank in stats),
        num_preempted_reqs=sum(rank.num_preempted_reqs for rank in stats),
        kv_cache_usage=sum(rank.kv_cache_usage for rank in stats) / len(stats),
        prefix_cache_stats=_add_up([rank.prefix_cache_stats for rank in stats]),
        spec_decoding_stats=_add_up([rank.spec_decoding_stats for rank in stats]),
        connector_prefix_cache_stats=_add_up([rank.connector_prefix_cache_stats for rank in stats]),
        num_kv_fetch_reqs_by_stage=_add_by_key([rank.num_kv_fetch_reqs_by_stage for rank in stats]),
        kv_connector_stats=_add_by_key([rank.kv_connector_stats for rank in stats]) or None,
    )


def _add_up(ranks: list[Any]) -> Any:
    """The sum of those dataclasses of counts that are there. Lists hold a count for each draft."""
    total, *others = [stats for stats in ranks if stats] or [None]
    for stats in others:
        for field in dataclasses.fields(total):
            ours = getattr(total, field.name)
            theirs = getattr(stats, field.name)
            if isinstance(ours, list):
                setattr(total, field.name, list(map(operator.add, ours, theirs)))
            elif isinstance(ours, dict):
                setattr(total, field.name, _add_by_key([ours, theirs]))
            elif type(ours) is int and field.name != "num_spec_tokens":
                setattr(total, field.name, ours + theirs)
    return total


def _add_by_key(ranks: list[Any]) -> dict[Any, Any]:
    total = Counter[Any]()
    for counts in filter(None, ranks):
        total.update(counts)
    return dict(total)
