"""Fetches a decode server's prompts. Each has a thread, so that a prefill server that hangs holds up only its own."""

import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from vllm.utils.network_utils import join_host_port

from vllm_ironwood.plugin.transfer.handover.side_channel import Answer, Ask, Channel, Receipt
from vllm_ironwood.plugin.transfer.handover.transport import Transport
from vllm_ironwood.plugin.transfer.metrics import NOT_RECEIVED
from vllm_ironwood.plugin.transfer.orders import Collect, Lost, Notice
from vllm_ironwood.plugin.transfer.settings import ConnectorSettings
from vllm_ironwood.runner.host.mover import Mover, PrefixBlocks

POLL_SECONDS = 0.005


@dataclass
class Collector:
    mover: Mover
    transport: Transport
    settings: ConnectorSettings
    facts: dict[str, str]

    def collect(self, job: Collect) -> Future[PrefixBlocks]:
        """Nothing reaches the devices until all has arrived."""
        outcome = Future[PrefixBlocks]()

        def run() -> None:
            try:
                blocks = self._fetch(job)
            except Exception as error:  # JAX's transfer server raises errors of several kinds
                server = join_host_port(job.source.host, job.source.port)
                outcome.set_exception(Lost(NOT_RECEIVED, f"Cannot collect the prompt from {server}: {error}."))
            else:
                outcome.set_result(self.mover.write(job.block_ids, blocks).result())

        threading.Thread(target=run, daemon=True).start()
        return outcome

    def notify(self, notice: Notice) -> None:
        """If it is lost, the lease ends by itself."""

        def run() -> None:
            with suppress(OSError, UnicodeError), self._call(notice.host, notice.port) as channel:
                channel.send(Ask(notice.action, notice.tickets))

        threading.Thread(target=run, daemon=True).start()

    def _fetch(self, job: Collect) -> PrefixBlocks:
        with self._call(job.source.host, job.source.port) as channel:
            address, *_ = channel.connection.getpeername()
            channel.send(Ask("collect", [job.source.ticket], self.facts, job.first_page))
            answer = channel.receive(Answer)
            if answer.refusal or not answer.port:
                raise ConnectionError(answer.refusal[:500] or "it is no prefill server")
            blocks = self.transport.pull(
                join_host_port(address, answer.port),
                answer.transfer_id,
                pages=len(job.block_ids.pages),
                seconds=channel.seconds_left(),
                wait=lambda: channel.watch(POLL_SECONDS),
            )
            channel.send_last(Receipt())
            return blocks

    @contextmanager
    def _call(self, host: str, port: int) -> Iterator[Channel]:
        deadline = time.monotonic() + self.settings.timeout_seconds
        with socket.create_connection((host, port), self.settings.timeout_seconds) as connection:
            yield Channel(connection, deadline=deadline)
