"""The checkpoint that vLLM's flags name: what its files hold, and its weights."""

from contextlib import AbstractContextManager, nullcontext

from jax.sharding import Mesh
from vllm.config import VllmConfig
from vllm.transformers_utils.utils import is_cloud_storage

from vllm_ironwood.checkpoint.dummy import dummy_weights
from vllm_ironwood.checkpoint.fingerprint import fingerprint
from vllm_ironwood.checkpoint.hub import checkpoint_folder
from vllm_ironwood.checkpoint.load import load_weights
from vllm_ironwood.checkpoint.storage import Folder, Storage
from vllm_ironwood.checkpoint.streamer import open_streamer
from vllm_ironwood.model.qwen import QwenWeights
from vllm_ironwood.parallel.compiling import Compile
from vllm_ironwood.plugin.model_config import model_spec
from vllm_ironwood.specs.deployment import Deployment
from vllm_ironwood.specs.model import ModelSpec


def served_model(config: VllmConfig) -> ModelSpec:
    flags, model = config.model_config, model_spec(config)
    if flags.quantization and not model.quantization.method:
        raise ValueError(
            "vllm-ironwood does not quantise a checkpoint; remove --quantization, or serve a quantised one."
        )
    return model


def load(config: VllmConfig, deployment: Deployment, mesh: Mesh, *, compile: Compile) -> QwenWeights:
    model, loading, shapes = config.model_config, config.load_config, QwenWeights.abstract(deployment, mesh)
    if loading.load_format == "dummy":
        return dummy_weights(shapes, seed=model.seed, compile=compile)
    with _open_storage(config) as storage:
        return load_weights(storage, deployment.model, shapes, show_progress=loading.use_tqdm_on_load, compile=compile)


def weights_fingerprint(config: VllmConfig) -> str:
    if config.load_config.load_format == "dummy":
        return f"dummy, from seed {config.model_config.seed}"
    with _open_storage(config) as storage:
        return fingerprint(storage)


def _open_storage(config: VllmConfig) -> AbstractContextManager[Storage]:
    model, loading = config.model_config, config.load_config
    source = model.model_weights or model.model  # for a bucket, `model` is the local copy of its small files
    if is_cloud_storage(source):
        return open_streamer(source)
    folder = checkpoint_folder(source, revision=model.revision, cache_dir=loading.download_dir, token=model.hf_token)
    return open_streamer(str(folder)) if loading.load_format == "runai_streamer" else nullcontext(Folder(folder))
