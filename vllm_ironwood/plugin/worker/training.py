"""vLLM's calls for weight updates and sleep. Each is checked here, before anything changes."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from vllm.config import VllmConfig

from vllm_ironwood.checkpoint.fingerprint import fingerprint
from vllm_ironwood.checkpoint.resident import ResidentWeights
from vllm_ironwood.checkpoint.update import Section, ServedModel
from vllm_ironwood.plugin.transfer.settings import ConnectorSettings
from vllm_ironwood.plugin.transfer.worker_connector import WorkerConnector
from vllm_ironwood.plugin.worker.checkpoint import may_tie_embeddings, open_source, weights_fingerprint
from vllm_ironwood.plugin.worker.device_memory import DeviceMemory
from vllm_ironwood.plugin.worker.hosts import gather_for
from vllm_ironwood.plugin.worker.status import KV_CACHE, TAGS, WEIGHTS, WorkerStatus, refusal
from vllm_ironwood.plugin.worker.transports import InProcess, SparseDisk, transport_of
from vllm_ironwood.plugin.worker.unsupported import NO_SLEEP_MODE, NO_TRANSPORT
from vllm_ironwood.plugin.worker.updates import Updater
from vllm_ironwood.runner.runner import Runner

UPDATE_IS_OPEN = "A weight update is open; call finish_weight_update first."


class TrainingWorker:
    vllm_config: VllmConfig
    device_memory: DeviceMemory

    def prepare_updates(self, runner: Runner, weights: ResidentWeights, connector: WorkerConnector | None) -> None:
        config = self.vllm_config
        transfers = ConnectorSettings.of(config)
        hands_over = transfers.sends or transfers.receives
        self.device_memory = DeviceMemory(
            runner,
            weights,
            connector,
            fingerprint=weights_fingerprint(config) if hands_over else "",
            is_dummy=config.load_config.load_format == "dummy",
        )
        self._updater = Updater(
            self.device_memory,
            ServedModel(weights.shapes, may_tie=may_tie_embeddings(config)),
            gather=gather_for(config.parallel_config),
            has_peers=hands_over or config.parallel_config.nnodes > 1,
            show_progress=config.load_config.use_tqdm_on_load,
        )
        transport = transport_of(config)
        self._transport = transport(self._updater, config) if transport else None
        self._weights_path: str | None = None  # of the last reload that had one
        self._has_open_update = False

    def get_status(self) -> WorkerStatus:
        """For the scheduler."""
        return self.device_memory.status

    def reload_weights(
        self, weights_iterator: Any = None, weights_path: Any = None, is_checkpoint_format: bool = True
    ) -> None:
        self._check_can_update()
        if is_checkpoint_format is not True:
            raise refusal("vllm-ironwood takes weights only as a checkpoint has them; remove is_checkpoint_format.")
        if weights_iterator is not None and weights_path is not None:
            raise refusal("Pass either weights_iterator or weights_path, not both.")
        if weights_iterator is not None:
            return self._updater.load_tensors(weights_iterator)
        if weights_path == "" or not isinstance(weights_path, str | os.PathLike | None):
            raise refusal(f"weights_path must be a folder or a bucket's URL, not {weights_path!r}.")
        source = str(weights_path) if weights_path else self._weights_path
        with ExitStack() as opened:
            with self._updater.stage():
                storage, contents = opened.enter_context(open_source(self.vllm_config, source))
                update = self._updater.plan(storage, contents.tensors)
                origin = fingerprint(storage) if self._updater.has_peers else ""
            self._updater.apply(storage, update, origin)
        self._weights_path = source

    def init_weight_transfer_engine(self, init_info: Any) -> None:
        self.check_no_update_is_open()
        self._given_transport().connect(init_info)

    def shutdown_weight_transfer_engine(self) -> None:
        self.check_no_update_is_open()
        self._given_transport().disconnect()

    def supports_draft_weight_updates(self) -> bool:
        return bool(self._transport and self._transport.takes_drafts and self.vllm_config.num_speculative_tokens)

    def start_weight_update(self) -> None:
        self._start_update(Section.TEXT)

    def start_draft_weight_update(self) -> None:
        if not self.supports_draft_weight_updates():
            raise refusal(
                "The draft head alone can be updated only with --speculative-config and the inproc backend; "
                "send its mtp.* tensors with the model's."
            )
        self._start_update(Section.DRAFT)

    def update_weights(self, update_info: Any) -> None:
        """A list has an entry for each worker, which here is a host."""
        parallel = self.vllm_config.parallel_config
        is_by_host = isinstance(update_info, list) and len(update_info) == parallel.nnodes
        with self._open_update() as transport:
            transport.receive(update_info[parallel.node_rank] if is_by_host else update_info)

    def finish_weight_update(self) -> None:
        with self._open_update() as transport:
            transport.finish()
        self._has_open_update = False

    def has_incomplete_weight_update(self) -> bool:
        return self._has_open_update or bool(self.device_memory.status.fault)

    def sleep(self, level: int = 1) -> None:
        self.check_can_sleep(level)
        if WEIGHTS not in self.device_memory.asleep:
            self.device_memory.sleep(level)

    def discard(self, tags: Sequence[str]) -> None:
        self.check_can_sleep(1)
        if set(tags) != {KV_CACHE}:
            raise refusal(f"Only {KV_CACHE!r} can be discarded; sleep at level 2 to discard the weights.")
        self.device_memory.discard_pools()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        if unknown := [tag for tag in tags or () if tag not in TAGS]:
            raise refusal(f"There is no tag {unknown[0]!r}; use {' or '.join(TAGS)}.")
        if self.device_memory.asleep:
            self.device_memory.wake_up(tags or TAGS)

    def check_can_sleep(self, level: int) -> None:
        """The scheduler asks too, since the engine aborts requests and empties caches before it calls `sleep`."""
        if not self.vllm_config.model_config.enable_sleep_mode:
            raise refusal(NO_SLEEP_MODE)
        if level not in (1, 2):
            raise refusal(f"There is no sleep level {level!r}; use 0, 1 or 2.")
        self.check_no_update_is_open()

    def check_no_update_is_open(self) -> None:
        if self._has_open_update:
            raise refusal(UPDATE_IS_OPEN)

    def _check_can_update(self) -> None:
        self.check_no_update_is_open()
        if WEIGHTS in self.device_memory.asleep:
            raise refusal(f"The weights are asleep; call wake_up with the tag {WEIGHTS!r} first.")

    def _given_transport(self) -> InProcess | SparseDisk:
        if not self._transport:
            raise refusal(NO_TRANSPORT)
        return self._transport

    def _start_update(self, section: Section) -> None:
        transport = self._given_transport()
        self._check_can_update()
        transport.start(section)
        self._has_open_update = True

    @contextmanager
    def _open_update(self) -> Iterator[InProcess | SparseDisk]:
        """As in vLLM, a call that fails ends the update."""
        transport = self._given_transport()
        if not self._has_open_update:
            raise refusal("No weight update is open; call start_weight_update first.")
        self._has_open_update = False
        yield transport
        self._has_open_update = True
