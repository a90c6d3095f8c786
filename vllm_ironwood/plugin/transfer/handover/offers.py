"""A prefill server's prompts, while they wait on the devices for a decode server to collect them."""

import socket
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from vllm_ironwood.log import logger
from vllm_ironwood.plugin.transfer.handover.facts import difference
from vllm_ironwood.plugin.transfer.handover.side_channel import Answer, Ask, Channel, Receipt
from vllm_ironwood.plugin.transfer.handover.transport import Transport
from vllm_ironwood.plugin.transfer.metrics import DECLINED, EXPIRED, NOT_SENT
from vllm_ironwood.plugin.transfer.orders import Lost, Offer
from vllm_ironwood.plugin.transfer.settings import ConnectorSettings
from vllm_ironwood.runner.host.mover import Mover, PrefixBlocks

MOST_LEASES = 10
WITHDRAWN = "A prompt was not handed over, because the server updates its weights or goes to sleep."
UNKNOWN = (
    "it does not have this prompt. Send both servers the same prompt, images, videos, adapter, cache_salt and n, "
    'once, and within "lease_seconds" of each other'
)


@dataclass(eq=False)
class _Lease:
    offer: Offer
    ends: float
    last_end: float  # no renewal passes it, or two servers could each wait for the pages that the other's offers hold
    outcome: Future[PrefixBlocks]


def listen(settings: ConnectorSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=1024)
    except OSError as error:
        place = f"{settings.host}, port {settings.port} ({error.strerror})"
        raise ValueError(f'Cannot listen on {place}; change "host" or "kv_port" in --kv-transfer-config.') from None


@dataclass
class Offers:
    mover: Mover
    transport: Transport
    settings: ConnectorSettings
    facts: Mapping[str, str]
    _leases: list[_Lease] = field(default_factory=list)  # whoever removes one settles its outcome
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def offer(self, offer: Offer) -> Future[PrefixBlocks]:
        now = time.monotonic()
        seconds = self.settings.lease_seconds
        lease = _Lease(offer, now + seconds, now + MOST_LEASES * seconds, Future())
        with self._lock:
            self._leases.append(lease)
        return lease.outcome

    def expire(self) -> None:
        with self._lock:
            for lease in [lease for lease in self._leases if lease.ends < time.monotonic()]:
                self._leases.remove(lease)
                lease.outcome.set_exception(Lost(EXPIRED, 'No server collected a prompt within "lease_seconds".'))

    def withdraw(self) -> None:
        """Take every offer back, when the caches are about to go."""
        with self._lock:
            while self._leases:
                self._leases.pop().outcome.set_exception(Lost(NOT_SENT, WITHDRAWN))

    def serve(self, listener: socket.socket) -> None:
        """Until the listener is closed."""
        while listener.fileno() >= 0:
            try:
                connection, _ = listener.accept()
            except OSError:  # closed, or out of descriptors for now
                time.sleep(0.1)
            else:
                threading.Thread(target=self._converse, args=(connection,), daemon=True).start()

    def _converse(self, connection: socket.socket) -> None:
        with connection:
            channel = Channel(connection, deadline=time.monotonic() + self.settings.timeout_seconds)
            try:
                ask = channel.receive(Ask)
            except OSError as error:
                logger.debug("A caller on the side channel was turned away: %s", error)
                return channel.send_last(Answer(refusal=str(error)))
            if ask.action == "renew":
                return self._renew(set(ask.tickets))
            lease = self._take(ask.tickets[0])
            if ask.action == "collect":
                self._answer(channel, ask, lease)
            elif lease:
                lease.outcome.set_exception(Lost(DECLINED, ""))

    def _answer(self, channel: Channel, ask: Ask, lease: _Lease | None) -> None:
        try:
            if refusal := difference(self.facts, ask.facts):
                raise ValueError(refusal)
            if not lease or ask.first_page >= len(lease.offer.block_ids.pages):
                raise ValueError(UNKNOWN)
            block_ids = lease.offer.block_ids
            blocks = self.mover.read(block_ids._replace(pages=block_ids.pages[ask.first_page :])).result()
            transfer_id = self.transport.post(blocks, seconds=channel.seconds_left())
            channel.send(Answer(port=self.transport.port, transfer_id=transfer_id))
            channel.receive(Receipt)
            lease.outcome.set_result(blocks)
        except Exception as error:  # whatever it was, the blocks have to be freed
            channel.send_last(Answer(refusal=str(error)))
            if lease:
                lease.outcome.set_exception(Lost(NOT_SENT, f"A prompt was not handed over: {error}."))

    def _renew(self, tickets: set[str]) -> None:
        with self._lock:
            for lease in self._leases:
                if lease.offer.ticket in tickets:
                    lease.ends = min(time.monotonic() + self.settings.lease_seconds, lease.last_end)

    def _take(self, ticket: str) -> _Lease | None:
        with self._lock:
            if lease := next((lease for lease in self._leases if lease.offer.ticket == ticket), None):
                self._leases.remove(lease)
            return lease
