"""The worker's side of the connector: it starts the ranks' jobs, keeps the offloaded blocks, and reports what ended."""

import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from vllm.v1.outputs import KVConnectorOutput

from vllm_ironwood.log import logger
from vllm_ironwood.plugin.transfer.handover.collector import Collector
from vllm_ironwood.plugin.transfer.handover.facts import WEIGHTS
from vllm_ironwood.plugin.transfer.handover.offers import Offers
from vllm_ironwood.plugin.transfer.handover.transport import Transport
from vllm_ironwood.plugin.transfer.metrics import HOST_BYTES, Counts
from vllm_ironwood.plugin.transfer.orders import Collect, Job, Key, Lost, Notice, Offer, Orders, Report, Restore, Store
from vllm_ironwood.plugin.transfer.settings import ConnectorSettings
from vllm_ironwood.runner.host.blocks import Block
from vllm_ironwood.runner.host.mover import Mover, PrefixBlocks

POLL_SECONDS = 0.001


class WorkerConnector:
    def __init__(self, mover: Mover, settings: ConnectorSettings) -> None:
        self._mover = mover
        self._settings = settings
        self._running: dict[Future[PrefixBlocks], tuple[Job, float]] = {}  # with the time of its start
        self._counts = Counts()
        self.host_blocks: dict[Key, Block] = {}
        self._host_bytes = 0

    def join_fleet(self, transport: Transport, facts: dict[str, str], listener: socket.socket | None) -> None:
        """A server that sends has a listener."""
        self.offers = Offers(self._mover, transport, self._settings, facts)
        self.collector = Collector(self._mover, transport, self._settings, facts)
        if listener:
            threading.Thread(target=self.offers.serve, args=(listener,), daemon=True).start()

    def name_weights(self, fingerprint: str) -> None:
        if self._settings.sends or self._settings.receives:
            self.offers.facts = self.collector.facts = self.collector.facts | {WEIGHTS: fingerprint}

    def end_all_jobs(self, move_blocks: Callable[[], None]) -> None:
        """Before the pools go. A hand-over that has begun is waited for, which takes "timeout_seconds" at most."""
        if self._settings.sends:
            self.offers.withdraw()
        while not all(move.done() for move in self._running):
            move_blocks()
            time.sleep(POLL_SECONDS)

    def start(self, ranks: Sequence[Orders], *, is_void: bool = False) -> None:
        """Every eviction comes first, since it may have made room for another rank.

        The jobs of a step that `is_void` end at once, as if they had moved their blocks.
        """
        evicted = [self.host_blocks.pop(key, {}) for orders in ranks for key in orders.evicted]
        self._count_host_bytes(-_bytes(evicted))
        start = self._skip if is_void else self._start
        for orders in ranks:
            self._running |= {start(job): (job, time.monotonic()) for job in orders.jobs}
            for notice in orders.notices:
                self.collector.notify(notice)

    def report(self, ranks: int) -> list[KVConnectorOutput]:
        if self._settings.sends:
            self.offers.expire()
        outputs = [KVConnectorOutput(finished_recving=set(), kv_connector_worker_meta=Report()) for _ in range(ranks)]
        for move in [move for move in self._running if move.done()]:
            job, started = self._running.pop(move)
            self._end(job, move, outputs[job.block_ids.rank], seconds=time.monotonic() - started)
        outputs[0].kv_connector_stats = self._counts.take()
        return outputs

    def _start(self, job: Job) -> Future[PrefixBlocks]:
        match job:
            case Restore():
                return self._mover.write(job.block_ids, [self.host_blocks[key] for key in job.keys])
            case Offer():
                return self.offers.offer(job)
            case Collect():
                return self.collector.collect(job)
        return self._mover.read(job.block_ids)

    def _skip(self, job: Job) -> Future[PrefixBlocks]:
        if isinstance(job, Collect):
            self.collector.notify(Notice("decline", job.source.host, job.source.port, [job.source.ticket]))
        skipped = Future[PrefixBlocks]()
        skipped.set_result([])
        return skipped

    def _end(self, job: Job, move: Future[PrefixBlocks], output: KVConnectorOutput, *, seconds: float) -> None:
        report = output.kv_connector_worker_meta
        report.ended.append(job.name)
        if isinstance(job, Restore | Collect):
            output.finished_recving.add(job.name)
        if isinstance(lost := move.exception(), Lost):
            self._counts.add_loss(lost.cause)
            if lost.message:
                logger.warning("%s", lost.message)
            if isinstance(job, Collect):
                output.failed_recving.add(job.name)
                report.failures[job.name] = lost.message
            return
        if not (blocks := move.result()):
            return
        self._counts.add_move(job.route, pages=len(blocks) - 1, size_bytes=_bytes(blocks), seconds=seconds)
        if isinstance(job, Store):
            self.host_blocks.update(zip(job.keys, blocks, strict=True))
            self._count_host_bytes(_bytes(blocks))

    def _count_host_bytes(self, change: int) -> None:
        if change:
            self._host_bytes += change
            self._counts.add(HOST_BYTES, self._host_bytes)


def _bytes(blocks: Sequence[Block]) -> int:
    return sum(array.nbytes for block in blocks for array in block.values())
