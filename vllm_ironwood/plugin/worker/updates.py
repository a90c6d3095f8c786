"""Replaces the weights, from files or from a trainer's tensors."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from vllm_ironwood.checkpoint.headers import Header
from vllm_ironwood.checkpoint.in_memory import Arrivals, Memory
from vllm_ironwood.checkpoint.pieces import Piece
from vllm_ironwood.checkpoint.storage import Storage
from vllm_ironwood.checkpoint.update import Section, ServedModel, Update
from vllm_ironwood.doctor.start_up import Gather
from vllm_ironwood.log import logger
from vllm_ironwood.plugin.worker.device_memory import DeviceMemory
from vllm_ironwood.plugin.worker.status import refusal
from vllm_ironwood.plugin.worker.tensors import Checksums, named_arrays

NO_DRAFTS = (
    "The draft head has no real weights, so its drafts will be rejected. The text is unchanged. To gain from drafts, "
    "call reload_weights once on a checkpoint that has the mtp.* tensors."
)


@dataclass
class Updater:
    memory: DeviceMemory
    model: ServedModel
    gather: Gather
    has_peers: bool  # whether other servers or hosts compare a fingerprint of the weights with theirs
    show_progress: bool

    @contextmanager
    def stage(self) -> Iterator[None]:
        """Work that fails on every host if it fails on one, and whose error says whether a weight has changed."""
        failure: BaseException | None = None
        try:
            yield
        except BaseException as error:  # even after an interrupt, half of the weights must not be served
            failure = error
        for host, fault in enumerate(self.gather(failure and f"{failure}")):
            if fault is not None:
                failure = failure or ValueError(f"On host {host}: {fault}")
        if failure is None:
            return
        if self.memory.status.is_updating:
            self.memory.fail_update(failure)
            failure.add_note("Nothing is served until an update succeeds.")
        elif isinstance(failure, ValueError | OSError):
            raise refusal(str(failure)) from failure
        raise failure

    def plan(self, storage: Storage, stored: Header) -> Update:
        return self.model.plan(storage, self.model.rename(stored), required=self.required(Section.TEXT))

    def required(self, section: Section) -> list[Section]:
        """Scales that no checkpoint gave get their defaults, as at a start."""
        lacks_scales = section is Section.TEXT and self.memory.lacks(Section.CACHE_SCALES)
        return [section, Section.CACHE_SCALES] if lacks_scales else [section]

    def apply(self, storage: Storage, update: Update, fingerprint: str) -> None:
        start = time.monotonic()
        with self.stage():
            if len(set(self.gather(fingerprint))) > 1:
                raise ValueError(f"The hosts hold different weights at {storage.location}; give all the same files.")
            self.memory.begin_change(update.sections)
            self.memory.weights.place(storage, update.tensors, update.pieces, show_progress=self.show_progress)
        self.end(update.sections, fingerprint, source=storage.location, start=start)

    def end(self, sections: Collection[Section], fingerprint: str, *, source: str, start: float) -> None:
        with self.stage():
            self.memory.end_update(dict.fromkeys(sections, fingerprint))
        logger.info("Updated %s from %s in %.1f s.", ", ".join(sorted(sections)), source, time.monotonic() - start)
        if self.memory.lacks(Section.DRAFT):
            logger.warning("%s", NO_DRAFTS)

    def load_tensors(self, weights: Any) -> None:
        """A collection is checked whole. An iterator may make each tensor as it goes, so it is placed as it comes."""
        if not isinstance(weights, Collection):
            stream = Stream(self, Section.TEXT)
            stream.receive(weights)
            return stream.finish()
        memory = Memory()
        checksums = Checksums()
        with self.stage():
            for name, array in named_arrays(weights):
                memory.add(name, array)
                if self.has_peers:
                    checksums.add(name, array)
            update = self.plan(memory, memory.header)
        self.apply(memory, update, checksums.fingerprint())


class Stream:
    """One update whose tensors come one after another, in any number of calls. It is over once a call has raised."""

    def __init__(self, updater: Updater, section: Section) -> None:
        self._updater = updater
        self._section = section
        self._arrivals = Arrivals(updater.model)
        self._checksums = Checksums()
        self._start = time.monotonic()

    def receive(self, weights: Any) -> None:
        with self._updater.stage():
            for name, array in named_arrays(weights):
                pieces = self._arrivals.add(name, array)
                if self._updater.has_peers:
                    self._checksums.add(name, array)
                self._place(pieces, self._arrivals.tensors)
                self._arrivals.release(name, pieces)

    def finish(self) -> None:
        with self._updater.stage():
            rest = self._arrivals.rest(required=self._updater.required(self._section))
            self._place(rest.pieces, rest.tensors)
        source = self._arrivals.memory.location
        self._updater.end(rest.sections, self._checksums.fingerprint(), source=source, start=self._start)

    def _place(self, pieces: list[Piece], tensors: Header) -> None:
        if not pieces:
            return
        sections = {self._updater.model.section_by_path[piece.path] for piece in pieces}
        if self._section is Section.DRAFT and sections != {Section.DRAFT}:
            raise ValueError("An update of the draft head takes only mtp.* tensors; use start_weight_update.")
        self._updater.memory.begin_change(sections)
        self._updater.memory.weights.place(self._arrivals.memory, tensors, pieces)
