"""The adapters in the worker's memory: those that were loaded, and those that requests still need."""

from collections.abc import Collection
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.exceptions import LoRAAdapterNotFoundError
from vllm.lora.request import LoRARequest

from vllm_ironwood.checkpoint.adapters.files import NoAdapter
from vllm_ironwood.checkpoint.adapters.read import REFUSED, read_adapter
from vllm_ironwood.doctor.start_up import Gather
from vllm_ironwood.log import logger
from vllm_ironwood.plugin.worker.adapter_access import adapter_access
from vllm_ironwood.specs import Adapter, Deployment


class Known(NamedTuple):
    """What an id stands for. It outlasts the adapter's eviction."""

    name: str
    path: str
    key: str
    paths: frozenset[str]  # with earlier ones, which a request on its way during a load in place still names


class HostAdapters:
    def __init__(self, config: VllmConfig, deployment: Deployment, *, gather: Gather) -> None:
        self._deployment = deployment
        self._gather = gather
        self._access = adapter_access(cache_dir=config.load_config.download_dir, token=config.model_config.hf_token)
        self._capacity = config.lora_config.max_cpu_loras if config.lora_config else 0
        self._known: dict[int, Known] = {}  # by vLLM's id, as are the next two
        self._pinned: set[int] = set()
        self.loaded: dict[int, Adapter] = {}  # the least recently used first
        self.held: dict[str, Adapter] = {}  # by key

    def load(self, request: LoRARequest) -> Adapter:
        """Nothing changes if it raises."""
        lora_id = request.lora_int_id
        if not self._deployment.lora:
            raise _refusal(request, "LoRA is off; start the server with --enable-lora.")
        if lora_id not in self._pinned and len(self._pinned) == self._capacity:
            raise _refusal(request, "All adapters in host memory are pinned; remove one, or raise --max-cpu-loras.")
        known = self._known.get(lora_id)
        if known and not request.load_inplace:
            adapter = self._find_again(request, known)
        else:
            adapter = self._read(request.lora_path)
            paths = frozenset({request.lora_path, *(known.paths if known else ())})
            self._known[lora_id] = Known(request.lora_name, request.lora_path, adapter.key, paths)
        self.loaded.pop(lora_id, None)
        if len(self.loaded) == self._capacity:
            del self.loaded[next(other for other in self.loaded if other not in self._pinned)]
        self.loaded[lora_id] = adapter
        return adapter

    def remove(self, lora_id: int) -> bool:
        """Its requests go on, and its id is free for another."""
        self._pinned.discard(lora_id)
        self.loaded.pop(lora_id, None)
        return self._known.pop(lora_id, None) is not None

    def pin(self, lora_id: int) -> None:
        if lora_id not in self.loaded:
            raise ValueError(f"Adapter {lora_id} is not in host memory; load it before you pin it.")
        self._pinned.add(lora_id)

    def keep_only(self, keys: Collection[str]) -> None:
        """No request needs any other."""
        self.held = {key: adapter for key, adapter in self.held.items() if key in keys}

    def _find_again(self, request: LoRARequest, known: Known) -> Adapter:
        if request.lora_name != known.name or request.lora_path not in known.paths:
            taken = f"Its id {request.lora_int_id} stands for {known.name!r} at {known.path}"
            raise _refusal(request, f"{taken}; give it another, or set load_inplace.")
        adapter = self.loaded.get(request.lora_int_id) or self.held.get(known.key) or self._read(known.path)
        if adapter.key != known.key:
            raise _refusal(
                request,
                f"It was evicted from host memory, and {known.path} has changed since it was loaded; load it again "
                "with load_inplace, and raise --max-cpu-loras.",
            )
        return adapter

    def _read(self, path: str) -> Adapter:
        """It fails on every host if it fails on one, so that all keep the same adapters."""
        try:
            adapter = read_adapter(path, self._deployment, self._access)
        except Exception as fault:
            self._gather((None, str(fault)))
            raise
        for host, (key, cause) in enumerate(self._gather((adapter.key, "It holds other weights there."))):
            if key != adapter.key:
                raise ValueError(f"{REFUSED} at {path:.300}; give all hosts the same files. On host {host}: {cause}")
        return adapter


def _refusal(request: LoRARequest, reason: str) -> ValueError:
    return ValueError(f"{REFUSED} {request.lora_name!r}. {reason}")


class LoraWorker:
    """vLLM's calls about adapters, and our scheduler's. The engine passes an error of the former on to its caller."""

    adapters: HostAdapters

    def add_lora(self, lora_request: LoRARequest) -> bool:
        try:
            self.adapters.load(lora_request)
        except NoAdapter:  # the API server answers these words with HTTP 404
            raise LoRAAdapterNotFoundError(lora_request.lora_name, lora_request.lora_path) from None
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self.adapters.remove(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        self.adapters.pin(lora_id)
        return True

    def list_loras(self) -> set[int]:
        return set(self.adapters.loaded)

    def hold_adapter(self, lora_request: LoRARequest) -> tuple[str | None, str | None]:
        """Keep the adapter for a new request, whatever is unloaded later. Return its key, or else what is wrong."""
        try:
            adapter = self.adapters.load(lora_request)
        except ValueError as fault:
            logger.warning("%s", fault)  # `LLM()` shows a failed request with no message
            return None, str(fault)
        except Exception as error:  # here it would end the engine
            logger.exception("An adapter could not be read.")
            return None, str(_refusal(lora_request, f"Reading it raised {error!r}; see the server's log."))
        self.adapters.held[adapter.key] = adapter
        return adapter.key, None
