"""Owns the weights and the pools while the server runs, and knows whether they are fit to serve.

The pools are given up for an update, as for sleep. Their contents are void anyway, and an update then has the room
that the start had.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from vllm_ironwood.checkpoint.resident import ResidentWeights
from vllm_ironwood.checkpoint.update import Section
from vllm_ironwood.compilation.cache_key import digest
from vllm_ironwood.plugin.transfer.worker_connector import WorkerConnector
from vllm_ironwood.plugin.worker.status import KV_CACHE, TAGS, WEIGHTS, WorkerStatus
from vllm_ironwood.runner.runner import Runner

ASLEEP = "The engine is asleep; call wake_up."
UPDATING = "The weights are being updated; send the request again after finish_weight_update."
DISCARDED = "Sleep at level 2 discarded the weights; load them with reload_weights or a weight update."
HALF_UPDATED = "A weight update failed part-way, so nothing is served until one succeeds. It failed with: {}"
NO_TOWER = "The vision tower has no real weights; send an update that has the visual.* tensors, or send only text."


class DeviceMemory:
    def __init__(
        self,
        runner: Runner,
        weights: ResidentWeights,
        connector: WorkerConnector | None,
        *,
        fingerprint: str,
        is_dummy: bool,
    ) -> None:
        self.weights = weights
        self.asleep: set[str] = set()
        self.status = WorkerStatus()
        self._runner = runner
        self._connector = connector
        self.has_pools = True
        self._failure: str | None = None  # of an update, until another has made the language model whole
        self._sections = set(map(Section.of, runner.deployment.weights))
        self._origins = dict.fromkeys(self._sections, fingerprint)  # of each section that is whole
        self._dummy = set(self._sections) if is_dummy else set()

    @property
    def fingerprint(self) -> str:
        """That of a start, if one checkpoint gave all the weights."""
        origins = [self._origins.get(section, "none") for section in sorted(self._sections)]
        return origins[0] if len(set(origins)) == 1 else digest(" ".join(origins).encode())[:16]

    def can_run(self, epoch: int) -> bool:
        """Whether a step that was scheduled in this epoch is still good."""
        return epoch == self.status.epoch and not self.status.fault

    def lacks(self, section: Section) -> bool:
        """Whether it is served, and has no weights of a real checkpoint."""
        return section in self._dummy or section in self._sections - self._origins.keys()

    def sleep(self, level: int) -> None:
        """Level 2 keeps the sections that a trainer may not have."""
        self._free_pools()
        try:
            self.weights.offload(discard=[Section.TEXT] if level == 2 else [])
            self.asleep |= set(TAGS)
            if level == 2:
                self._lose([Section.TEXT])
        finally:
            self._settle()

    def discard_pools(self) -> None:
        self.asleep.add(KV_CACHE)
        self._free_pools()
        self._settle()

    def wake_up(self, tags: Collection[str]) -> None:
        if WEIGHTS in self.asleep and WEIGHTS in tags:
            self._lose(self.weights.restore())
        self.asleep -= set(tags)
        if not self.status.is_updating:  # or else its end will
            self._settle()

    def begin_change(self, sections: Iterable[Section]) -> None:
        """Call it before a weight of these sections is overwritten, and `end_update` or `fail_update` at the end."""
        if not self.status.is_updating:
            self._free_pools()
            self._announce(fault=UPDATING, is_updating=True, weights_epoch=self.status.epoch + 1)
            self._lose(self.weights.restore())
        self._lose(sections)

    def end_update(self, origins: Mapping[Section, str]) -> None:
        self._origins |= origins
        self._dummy -= origins.keys()
        if self._sections & {Section.TEXT, Section.CACHE_SCALES} <= self._origins.keys():
            self._failure = None
        self._settle()

    def fail_update(self, error: BaseException) -> None:
        self._failure = HALF_UPDATED.format(str(error) or repr(error))
        self._lose(self.weights.restore())
        self._settle()

    def _lose(self, sections: Iterable[Section]) -> None:
        for section in sections:
            self._origins.pop(section, None)

    def _free_pools(self) -> None:
        if not self.has_pools:
            return
        if self._connector:
            self._connector.end_all_jobs(self._runner.move_blocks)
        self._runner.free_state()
        self.has_pools = False
        self._announce(fault=ASLEEP)

    def _settle(self) -> None:
        """Make ready all that is awake. Should the devices refuse, the status stays one in which nothing runs."""
        if WEIGHTS not in self.asleep:
            self._runner.weights = self.weights.for_steps()
        if KV_CACHE not in self.asleep and not self.has_pools:
            self._runner.restore_state()
            self.has_pools = True
        if self._connector:
            self._connector.name_weights(self.fingerprint)
        is_blind = self.lacks(Section.VISION) and not {Section.TEXT, Section.VISION} <= self._dummy
        fault = self._failure or (None if Section.TEXT in self._origins else DISCARDED)
        self._announce(
            fault=ASLEEP if self.asleep else fault,
            is_updating=False,
            vision_fault=NO_TOWER if is_blind else None,
        )

    def _announce(self, **changes: Any) -> None:
        self.status = replace(self.status, epoch=self.status.epoch + 1, **changes)
