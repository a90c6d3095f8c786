"""Chooses the rank for a new request. Ranks step together, so each step takes as long as the busiest one needs."""

from collections.abc import Sequence

from vllm.v1.request import Request

from vllm_ironwood.plugin.scheduling.rank_scheduler import RankScheduler

# How far a rank may be ahead of the least loaded one and still get a request whose prefix it holds.
MOST_EXTRA_REQUESTS = 8
MOST_EXTRA_BACKLOG = 2  # prompt tokens beyond one step's, for each one that the prefix saves


def place(request: Request, ranks: Sequence[RankScheduler], *, spreads_prompts: bool) -> RankScheduler:
    """The rank that holds most of the request's prefix, of those that are not overloaded or crowded."""

    def busyness(rank: RankScheduler) -> tuple:
        return _prefill_queue(rank, request) if spreads_prompts else (), _load(rank), _last_start_ns(rank)

    least, *others = sorted(ranks, key=busyness)
    if not least.cache_config.enable_prefix_caching:
        return least
    hits = {rank: rank.expected_hit(request)[0] for rank in (least, *others)}

    def is_overloaded(rank: RankScheduler) -> bool:
        extra_backlog = _backlog(rank) - _backlog(least) - rank.max_num_scheduled_tokens
        return (
            len(rank.requests) - len(least.requests) >= MOST_EXTRA_REQUESTS
            or extra_backlog > MOST_EXTRA_BACKLOG * (hits[rank] - hits[least])
            or _has_room(least, request.num_tokens - hits[least]) > _has_room(rank, request.num_tokens - hits[rank])
        )

    def cached(rank: RankScheduler) -> tuple[int, int]:
        """Pages with no state save nothing yet. But that rank will save a state there, and knows the turns' pace."""
        return hits[rank], rank.kv_cache_manager.pages.get_num_cached_tokens(request)

    best_first = sorted(hits, key=cached, reverse=True)
    return next(rank for rank in best_first if not is_overloaded(rank) and not _is_crowded(rank, least, request))


def _is_crowded(rank: RankScheduler, least: RankScheduler, request: Request) -> bool:
    """Whether this is a new conversation, and the rank has begun many since `least` last began one.

    On an idle server, common instructions would otherwise draw all conversations into the slots of one rank.
    """
    history = rank.states.pool.history
    return history.starts_ns[0] > _last_start_ns(least) and not history.is_next_turn(request.block_hashes)


def _last_start_ns(rank: RankScheduler) -> int:
    return rank.states.pool.history.starts_ns[-1]


def _prefill_queue(rank: RankScheduler, request: Request) -> tuple[bool, int]:
    """Whether the request would wait for room; then the steps of prefill ahead of it, if the rank has room.

    Prompts on different ranks fill the same steps, while those on one rank each need steps of their own.
    """
    if not _has_room(rank, request.num_tokens):
        return True, 0
    return False, _backlog(rank) // rank.max_num_scheduled_tokens


def _load(rank: RankScheduler) -> tuple[bool, float]:
    """Whether a request would have to wait; then the fractions of `max_num_seqs` and of the pages in use, added up."""
    seqs_fraction = len(rank.requests) / rank.max_num_running_reqs
    tokens = sum(request.num_tokens for request in rank.requests.values())
    pages_fraction = tokens / (rank.kv_cache_config.num_blocks * rank.block_size)
    return seqs_fraction >= 1, seqs_fraction + max(pages_fraction, rank.get_kv_cache_usage())  # offers hold pages too


def _has_room(rank: RankScheduler, tokens: int) -> bool:
    free_tokens = rank.kv_cache_manager.block_pool.get_num_free_blocks() * rank.block_size
    return len(rank.requests) < rank.max_num_running_reqs and _backlog(rank) + tokens <= free_tokens


def _backlog(rank: RankScheduler) -> int:
    return rank.states.shared_prefixes.backlog()
