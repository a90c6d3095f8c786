"""The worker: vLLM's calls, in the order that it makes them, passed on to the runner."""

import os
import random
import time
from typing import Any

import jax
import numpy as np
from vllm.config.profiler import validate_profile_prefix
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheLayerConfig
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_ironwood.checkpoint.resident import ResidentWeights
from vllm_ironwood.compilation.cache_key import digest, toolchain
from vllm_ironwood.compilation.compiler import Compilation
from vllm_ironwood.compilation.device_layouts import accepting_any_layout
from vllm_ironwood.compilation.program_cache import ProgramCache
from vllm_ironwood.compilation.report import check_room
from vllm_ironwood.doctor.blame import naming_kernels, watching_warm_up
from vllm_ironwood.doctor.start_up import check_kernels, check_programs
from vllm_ironwood.log import logger
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.parallel.mesh import mesh_for
from vllm_ironwood.plugin.cache.backends import GQA, layer_configs
from vllm_ironwood.plugin.config.deployment import choose_deployment, size_pools
from vllm_ironwood.plugin.config.devices import check_free_memory, find_devices
from vllm_ironwood.plugin.config.settings import Settings, given_settings
from vllm_ironwood.plugin.config.summary import summarise
from vllm_ironwood.plugin.internals.tracebacks import refusal_ends_the_engine
from vllm_ironwood.plugin.scheduling.steps import PendingOutputs, RankOutputs, RankSchedules, plan_of
from vllm_ironwood.plugin.transfer.handover.facts import facts_of
from vllm_ironwood.plugin.transfer.handover.offers import listen
from vllm_ironwood.plugin.transfer.handover.transport import Transport
from vllm_ironwood.plugin.transfer.offload.host_memory import check_host_memory
from vllm_ironwood.plugin.transfer.settings import ConnectorSettings
from vllm_ironwood.plugin.transfer.worker_connector import WorkerConnector
from vllm_ironwood.plugin.worker.adapters import HostAdapters, LoraWorker
from vllm_ironwood.plugin.worker.checkpoint import open_checkpoint
from vllm_ironwood.plugin.worker.hosts import check_hosts_agree, errors_end_a_follower, gather_for, join_hosts
from vllm_ironwood.plugin.worker.profiler import JaxProfiler
from vllm_ironwood.plugin.worker.training import TrainingWorker
from vllm_ironwood.plugin.worker.transports import transport_of
from vllm_ironwood.plugin.worker.unsupported import RefusingWorker
from vllm_ironwood.runner.plan import StepPlan
from vllm_ironwood.runner.programs import Signatures, define_programs, define_state, weight_formats
from vllm_ironwood.runner.runner import Forwarded, Runner


class IronwoodWorker(LoraWorker, TrainingWorker, RefusingWorker, WorkerBase):
    _unsampled: tuple[RankSchedules, Forwarded | None, list[KVConnectorOutput]]  # None if the step was skipped

    @refusal_ends_the_engine()
    def init_device(self) -> None:
        settings = Settings.of(self.vllm_config)
        transport_of(self.vllm_config)
        hosts = self.parallel_config.nnodes
        if hosts > 1:
            join_hosts(self.parallel_config)
            check_hosts_agree({"the layout": str(settings.layout or "left open")})
        devices = find_devices(settings.layout.devices if settings.layout else None, hosts=hosts)
        self.on_tpu = devices[0].platform == "tpu"
        self.deployment, reason = choose_deployment(self.vllm_config, devices)
        self.mesh = mesh_for(self.deployment, devices)
        self.memory = size_pools(self.vllm_config, self.deployment, on_tpu=self.on_tpu)
        if hosts > 1:
            pools = {"the pools": (self.memory.pages, self.memory.state_slots), "the seed": self.model_config.seed}
            check_hosts_agree(vars(self.deployment) | pools | toolchain(self.mesh) | {"processor": "any"})
        check_free_memory(self.mesh.local_devices, self.memory)
        check_host_memory(self.vllm_config, self.deployment)
        self.transfers = ConnectorSettings.of(self.vllm_config)
        self.listener = listen(self.transfers) if self.transfers.sends else None  # a taken port shows at once
        hardware = devices[0].device_kind if self.on_tpu else "simulated CPU"
        holds = settings.sizes.holds_prefills(self.deployment.ranks)
        summary = summarise(
            self.deployment, self.memory, hardware=hardware, reason=reason, holds=holds, hints=settings.sizes.hints
        )
        logger.info("vllm-ironwood\n%s", summary)
        self.seeds = random.Random(self.model_config.seed)
        self.adapters = HostAdapters(self.vllm_config, self.deployment, gather=gather_for(self.parallel_config))
        self.profiler = JaxProfiler(self.vllm_config.profiler_config)

    @refusal_ends_the_engine()
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        """What fails soonest comes first: the checkpoint's headers, the kernels, and only then the weights."""
        self.cache = ProgramCache(Settings.of(self.vllm_config).compile_cache, self.deployment, self.mesh, self.memory)
        pools = {"pages": self.memory.pages, "state_slots": self.memory.state_slots}
        self.shapes = Signatures.of(self.deployment, self.mesh, **pools)
        steps = define_programs(self.deployment, self.mesh, self.shapes)
        state = define_state(self.shapes)
        with open_checkpoint(self.vllm_config, self.deployment, self.mesh) as loader:
            # A compilation cannot be stopped. Begun sooner, the steps' would keep a failed start from ending.
            self._check_kernels()
            logger.info("Preparing %s, with the cache in %s", ", ".join(steps), self.cache.folder)
            with (
                naming_kernels(self.deployment, given_settings(self.vllm_config)),
                Compilation(self.cache, loader.programs | steps | state) as compilation,
            ):
                weights = loader.load(compilation)
                loaded = time.monotonic()
                compiled = compilation.wait()
        self.compile_seconds = time.monotonic() - loaded
        if self.parallel_config.nnodes > 1:
            source = self.model_config.model_weights or self.model_config.model
            norms = digest(np.asarray(weights.mixer_norm.addressable_data(0)).tobytes())
            check_hosts_agree({"the model": "a folder" if os.path.isdir(source) else source, "norms hashed to": norms})
        if self.on_tpu:
            check_room([compiled[name] for name in steps], self.memory, self.deployment.chip)
        self.programs = accepting_any_layout({name: compiled[name] for name in steps | state})
        formats = weight_formats(self.deployment, compiled)
        self.weights = ResidentWeights(weights, formats, Shapes(self.deployment, self.mesh), compiled)

    def _check_kernels(self) -> None:
        gather = gather_for(self.parallel_config)
        settings = given_settings(self.vllm_config)
        with Compilation(self.cache, check_programs(self.deployment, self.mesh)) as compilation:
            checked = check_kernels(
                self.deployment, self.mesh, compile=compilation.get, settings=settings, gather=gather
            )
        if checked:
            logger.info("These kernels agree with their references: %s", ", ".join(checked))

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_rank_sizes(self) -> dict[str, Any]:
        """For the API servers."""
        state_slots = self.memory.state_slots - 1  # without the null slot
        return {"ranks": self.deployment.ranks, "buckets": self.deployment.all_buckets, "state_slots": state_slots}

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return layer_configs(self.deployment, state_slots=self.memory.state_slots)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return [layout.name for layout in GQA.get_class().supported_kv_cache_layouts()]

    def determine_available_memory(self) -> int:
        """The bytes of one rank's pages."""
        return self.memory.pages * self.memory.page_bytes

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        assert kv_cache_config.num_blocks <= self.memory.pages, "the schedulers would hand out pages that do not exist"

    @errors_end_a_follower()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        self.runner = Runner(self.deployment, self.shapes, self.programs, self.weights.for_steps())
        with watching_warm_up(self.deployment, given_settings(self.vllm_config)):
            self.runner.warm_up()
        self.connector = WorkerConnector(self.runner.mover, self.transfers) if self.runner.mover else None
        self.prepare_updates(self.runner, self.weights, self.connector)
        logger.info(
            "Loaded %d programs from the cache, and compiled %d.", len(self.cache.loaded), len(self.cache.compiled)
        )
        return CompilationTimes(language_model=self.compile_seconds, encoder=0.0)

    @errors_end_a_follower()
    def execute_model(self, scheduler_output: RankSchedules) -> RankOutputs | None:
        self.adapters.keep_only(scheduler_output.adapters)
        page_tokens = self.deployment.paged.page_tokens
        plan = plan_of(scheduler_output, self.seeds, page_tokens=page_tokens, adapters=self.adapters.held)
        if not self.device_memory.can_run(scheduler_output.epoch):
            return self._skip(scheduler_output, plan.released)
        self.runner.update(plan)
        reports = self._move_caches(scheduler_output)
        if not plan.scheduled:
            return RankOutputs.empty(self.deployment.ranks, reports)
        self.profiler.step()
        self._unsampled = scheduler_output, self.runner.execute(plan), reports
        return None

    def _skip(self, schedules: RankSchedules, released: list[str]) -> RankOutputs | None:
        """The step was scheduled for caches that have gone. The scheduler will preempt its requests."""
        self.runner.table.update(StepPlan(released=released))
        reports = self._move_caches(schedules, is_void=True)
        if not schedules.num_scheduled_tokens:
            return RankOutputs.void(schedules, self.get_status(), reports)
        self._unsampled = schedules, None, reports
        return None

    def _move_caches(self, schedules: RankSchedules, *, is_void: bool = False) -> list[KVConnectorOutput]:
        """This step's jobs come last, so that none of their copies is launched before the step is."""
        if not self.connector:
            return []
        if self.device_memory.has_pools:
            self.runner.move_blocks()
        self.connector.start([schedule.kv_connector_metadata for schedule in schedules.ranks], is_void=is_void)
        return self.connector.report(self.deployment.ranks)

    def notify_kv_cache_ready(self) -> None:
        if self.connector and (self.transfers.sends or self.transfers.receives):
            facts = facts_of(self.deployment, weights=self.device_memory.fingerprint)
            self.connector.join_fleet(Transport(self.transfers.host, self.deployment), facts, self.listener)

    def get_kv_connector_handshake_metadata(self) -> None:
        """The schedulers need none."""

    @errors_end_a_follower()
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> PendingOutputs | RankOutputs:
        """With a grammar, an update can come between a step's forward pass and this."""
        schedules, forwarded, reports = self._unsampled
        if not forwarded or not self.device_memory.can_run(schedules.epoch):
            return RankOutputs.void(schedules, self.get_status(), reports)
        masks = (grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask) if grammar_output else ()
        return PendingOutputs(schedules, self.runner.sample(forwarded, *masks), reports)

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        """vLLM asks only when it schedules step by step, or when a grammar has to follow the drafts."""
        schedules, forwarded, _ = self._unsampled
        if not forwarded or not self.device_memory.can_run(schedules.epoch):
            return None
        return DraftTokenIds(forwarded.step.request_ids, self.runner.drafts(forwarded.step))

    def probe_forward(self) -> str | None:
        """Behind /health_generate."""
        if fault := self.get_status().fault:
            return fault
        try:
            self.runner.probe()
        except jax.errors.JaxRuntimeError as error:
            return repr(error)
        return None

    def profile(
        self,
        is_start: bool = True,
        profile_prefix: str | None = None,
        *,
        delay_iterations: int | None = None,
        max_iterations: int | None = None,
    ) -> None:
        if self.vllm_config.profiler_config.profiler != "torch":
            raise RuntimeError("""Pass --profiler-config '{"profiler": "torch", "torch_profiler_dir": DIR}' first.""")
        if is_start:
            validate_profile_prefix(profile_prefix)
            self.profiler.set_output_name(profile_prefix or "")
            self.profiler.start(delay_iterations=delay_iterations, max_iterations=max_iterations)
        else:
            self.synchronize_device()
            self.profiler.stop()

    def synchronize_device(self) -> None:
        if self.device_memory.has_pools:
            self.runner.wait_until_idle()

    def reset_encoder_cache(self) -> None:
        self.runner.table.encoder_cache.clear()
