"""One rank's part in handing a prompt from a prefill server to a decode server.

All but the prompt's last token is handed over, and the decode server computes that one to get its first logits.
"""

import hashlib
import json
import time
from array import array
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from vllm.v1.request import Request, RequestStatus

from vllm_ironwood.plugin.scheduling.adapters import key_of
from vllm_ironwood.plugin.transfer.handover.params import Source, source_of
from vllm_ironwood.plugin.transfer.jobs import Jobs
from vllm_ironwood.plugin.transfer.orders import Collect, Notice, Offer
from vllm_ironwood.plugin.transfer.settings import ConnectorSettings
from vllm_ironwood.state_cache.cache import StateCache

RENEWALS_PER_LEASE = 4


def ticket_of(request: Request) -> str:
    """It names the prompt and the adapter's content, so no request can collect the cache of another.

    It also lets each of a request's several prompts or choices find its own, though vLLM returns the params of one.
    """
    mm_items = [(mm_item.identifier, mm_item.mm_position.offset) for mm_item in request.mm_features]
    head = json.dumps([request.cache_salt, mm_items, key_of(request)]).encode()
    return hashlib.sha256(head + array("i", request.prompt_token_ids).tobytes()).hexdigest()[:32]


def handed_tokens(request: Request) -> int:
    return request.num_prompt_tokens - 1


class Sender:
    def __init__(self, jobs: Jobs, states: StateCache, settings: ConnectorSettings, *, block_tokens: int) -> None:
        self._jobs = jobs
        self._states = states
        self._settings = settings
        self._block_tokens = block_tokens
        self._tickets: dict[Request, str] = {}
        self.to_offer: dict[str, Request] = {}

    def add(self, request: Request) -> None:
        if (request.kv_transfer_params or {}).get("do_remote_decode"):
            self._tickets[request] = ticket_of(request)
            if handed_tokens(request):
                self.to_offer[request.request_id] = request

    def offer_due(self, scheduled: Collection[str]) -> None:
        """Offer the prompts whose last token is in the step that is being planned."""
        for request_id in scheduled if self.to_offer else ():
            request = self.to_offer.get(request_id)
            if request and request.num_computed_tokens > handed_tokens(request):
                del self.to_offer[request_id]
                pages = -(-handed_tokens(request) // self._block_tokens)
                state_slot = self._states.freeze(request)
                block_ids = self._jobs.block_ids(request, range(pages), state_slot)
                offer = Offer(self._jobs.new_name(), block_ids, self._tickets[request])
                self._jobs.order(offer, self._jobs.pin(request, pages, state_slot))

    def finish(self, request: Request) -> dict[str, Any] | None:
        """The params for the decode server."""
        self.to_offer.pop(request.request_id, None)
        ticket = self._tickets.pop(request, None)
        if ticket and request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED):
            return Source(self._settings.host, self._settings.port, ticket).as_params()
        return None


class Receiver:
    def __init__(self, jobs: Jobs, settings: ConnectorSettings) -> None:
        self._jobs = jobs
        self._renewal_seconds = settings.lease_seconds / RENEWALS_PER_LEASE
        self._renewed = time.monotonic()
        self.waiting: dict[Request, Source] = {}  # a request that is preempted later computes its prompt here

    def add(self, request: Request) -> None:
        """vLLM follows a failed request with one that aborts at once. Declining for it could free another's offer."""
        if (source := source_of(request)) and handed_tokens(request) and not request.abort_immediately:
            self.waiting[request] = source._replace(ticket=ticket_of(request))

    def collect(self, request: Request, pages: range, state_slot: int) -> None:
        block_ids = self._jobs.block_ids(request, pages, state_slot)
        self._jobs.order(Collect(request.request_id, block_ids, self.waiting.pop(request), pages.start))

    def decline(self, request: Request) -> None:
        """If its prompt is still on offer, the prefill server may free it."""
        if source := self.waiting.pop(request, None):
            self._jobs.notify(Notice("decline", source.host, source.port, [source.ticket]))

    def renew_leases(self) -> None:
        """For the requests that wait to be admitted."""
        if time.monotonic() < self._renewed + self._renewal_seconds:
            return
        self._renewed = time.monotonic()
        tickets = defaultdict(list)
        for host, port, ticket in self.waiting.values():
            tickets[host, port].append(ticket)
        for (host, port), own in tickets.items():
            self._jobs.notify(Notice("renew", host, port, own))
