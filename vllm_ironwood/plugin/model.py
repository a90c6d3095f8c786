"""The classes that vLLM's model registry gives for the Qwen3.5 architectures."""

from contextlib import AbstractContextManager, nullcontext

from jax.sharding import Mesh
from vllm.config import VllmConfig
from vllm.model_executor.models import qwen3_5
from vllm.transformers_utils.utils import is_cloud_storage

from vllm_ironwood.checkpoint.dummy import dummy_weights
from vllm_ironwood.checkpoint.fingerprint import fingerprint
from vllm_ironwood.checkpoint.hub import checkpoint_folder
from vllm_ironwood.checkpoint.load import load_weights
from vllm_ironwood.checkpoint.storage import Folder, Storage
from vllm_ironwood.checkpoint.streamer import open_streamer
from vllm_ironwood.model.qwen import QwenWeights
from vllm_ironwood.parallel.compiling import Compile
from vllm_ironwood.specs.deployment import Deployment


class OnIronwood:
    """vLLM reads the model's abilities from a class, and the worker gets the weights from it.

    The torch base is never built. It tells vLLM that the model is a hybrid, and which processor its pictures take.
    """

    supports_lora = False
    supports_pp = False

    @staticmethod
    def load(config: VllmConfig, deployment: Deployment, mesh: Mesh, *, compile: Compile) -> QwenWeights:
        model, loading, shapes = config.model_config, config.load_config, QwenWeights.abstract(deployment, mesh)
        if loading.load_format == "dummy":
            return dummy_weights(shapes, seed=model.seed, compile=compile)
        with _open_storage(config) as storage:
            return load_weights(
                storage, deployment.model, shapes, show_progress=loading.use_tqdm_on_load, compile=compile
            )

    @staticmethod
    def fingerprint(config: VllmConfig) -> str:
        if config.load_config.load_format == "dummy":
            return f"dummy, from seed {config.model_config.seed}"
        with _open_storage(config) as storage:
            return fingerprint(storage)


class IronwoodText(OnIronwood, qwen3_5.Qwen3_5ForCausalLM):
    pass


class IronwoodDense(OnIronwood, qwen3_5.Qwen3_5ForConditionalGeneration):
    pass


class IronwoodMoe(OnIronwood, qwen3_5.Qwen3_5MoeForConditionalGeneration):
    pass


def _open_storage(config: VllmConfig) -> AbstractContextManager[Storage]:
    model, loading = config.model_config, config.load_config
    source = model.model_weights or model.model  # for a bucket, `model` is the local copy of its small files
    if is_cloud_storage(source):
        return open_streamer(source)
    folder = checkpoint_folder(source, revision=model.revision, cache_dir=loading.download_dir, token=model.hf_token)
    return open_streamer(str(folder)) if loading.load_format == "runai_streamer" else nullcontext(Folder(folder))
