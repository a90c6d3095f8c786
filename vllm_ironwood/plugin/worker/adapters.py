"""The adapters in the worker's memory: those that were loaded, and those that requests still need."""

from collections.abc import Collection

from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest

from vllm_ironwood.specs import Adapter, Deployment


class HostAdapters:
    def __init__(self, config: VllmConfig, deployment: Deployment) -> None:
        self._deployment = deployment
        self.loaded: dict[int, Adapter] = {}  # by vLLM's id
        self.held: dict[str, Adapter] = {}  # by key

    def load(self, request: LoRARequest) -> Adapter:
        from vllm_ironwood.checkpoint.adapters.read import read_adapter

        if request.load_inplace or request.lora_int_id not in self.loaded:
            self.loaded[request.lora_int_id] = read_adapter(request.lora_path, self._deployment)
        return self.loaded[request.lora_int_id]

    def keep_only(self, keys: Collection[str]) -> None:
        """No request needs any other."""
        self.held = {key: self.held[key] for key in keys}


class LoraWorker:
    """vLLM's calls about adapters, and our scheduler's."""

    adapters: HostAdapters

    def add_lora(self, lora_request: LoRARequest) -> bool:
        self.adapters.load(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        return self.adapters.loaded.pop(lora_id, None) is not None

    def list_loras(self) -> set[int]:
        return set(self.adapters.loaded)

    def hold_adapter(self, lora_request: LoRARequest) -> tuple[str | None, str | None]:
        """Keep the adapter for a new request, whatever is unloaded later. Return its key, or else what is wrong."""
        try:
            adapter = self.adapters.load(lora_request)
        except ValueError as fault:
            return None, str(fault)
        self.adapters.held[adapter.key] = adapter
        return adapter.key, None
