"""The checkpoint that vLLM's flags name: what its files hold, and its weights."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from jax.sharding import Mesh
from vllm.config import VllmConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.transformers_utils.utils import is_cloud_storage

from vllm_ironwood.checkpoint.dummy import dummy_weights
from vllm_ironwood.checkpoint.file_names import NoWeights
from vllm_ironwood.checkpoint.files import Contents, find_contents
from vllm_ironwood.checkpoint.fingerprint import fingerprint
from vllm_ironwood.checkpoint.headers import read_each
from vllm_ironwood.checkpoint.hub import Repository, open_repository
from vllm_ironwood.checkpoint.inventory import as_stored
from vllm_ironwood.checkpoint.load import load_weights, loading_programs
from vllm_ironwood.checkpoint.storage import Folder, Storage
from vllm_ironwood.checkpoint.streamer import open_streamer
from vllm_ironwood.compilation.compiler import Compilation
from vllm_ironwood.compilation.lowering import Lower
from vllm_ironwood.log import logger
from vllm_ironwood.model.qwen import QwenWeights
from vllm_ironwood.plugin.config.hf_config import model_spec
from vllm_ironwood.plugin.config.settings import Settings
from vllm_ironwood.specs import Deployment, ModelSpec, as_the_flag_asks
from vllm_ironwood.specs.config import read_model
from vllm_ironwood.specs.declared import disagreements

CONFIG_FILE = "config.json"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
ARCHITECTURE = ("vocab", "hidden", "layers", "block_layers", "norm_eps", "attention", "delta_net", "experts")

_warn_once = cache(logger.warning)


def served_model(config: VllmConfig) -> ModelSpec:
    """The config's model, as the headers correct it. Compiling needs no weights, so it does not insist on them."""
    contents = None
    if config.load_config.load_format != "dummy":
        try:
            with suppress(NoWeights), _open_storage(config) as storage:
                contents = find_contents(storage)
        except ValueError as error:
            logger.warning("Only config.json says what the weights' formats are, because: %s", error)
    return _model_in(contents, config)


@dataclass(frozen=True)
class Loader:
    programs: dict[str, Lower]  # that `load` or a later update will ask for
    load: Callable[[Compilation], QwenWeights]


@contextmanager
def open_checkpoint(config: VllmConfig, deployment: Deployment, mesh: Mesh) -> Iterator[Loader]:
    """A checkpoint that does not fit the deployment is refused here. Only `Loader.load` downloads or reads weights."""
    if config.load_config.load_format == "dummy":
        shapes = QwenWeights.abstract(deployment, mesh)
        seed = config.model_config.seed
        programs = loading_programs(deployment, mesh)
        yield Loader(programs, lambda compilation: dummy_weights(shapes, seed=seed, compile=compilation.get))
        return
    with _open_storage(config) as storage:
        contents = find_contents(storage)
        if _model_in(contents, config) != deployment.model:
            raise ValueError(
                f"{storage.location} changed during the start, or could not be read at first; start again."
            )
        if passed_over := contents.describe_passed_over():
            logger.warning("%s", passed_over)

        def load(compilation: Compilation) -> QwenWeights:
            with _downloaded(storage, contents, config) as local:
                return load_weights(
                    local,
                    contents.tensors if local is storage else find_contents(local).tensors,  # a cache may be damaged
                    deployment,
                    mesh,
                    show_progress=config.load_config.use_tqdm_on_load,
                    compile=compilation.get,
                    between_batches=compilation.raise_any_failure,
                )

        yield Loader(loading_programs(deployment, mesh), load)


def weights_fingerprint(config: VllmConfig) -> str:
    if config.load_config.load_format == "dummy":
        return f"dummy, from seed {config.model_config.seed}"
    with _open_storage(config) as storage:
        return fingerprint(storage)


def may_tie_embeddings(config: VllmConfig) -> bool:
    """vLLM unties the head on seeing its name in any file of a folder."""
    return model_spec(config).tied_embeddings or config.model_config.word_embeddings_untied_by_checkpoint


@contextmanager
def open_source(config: VllmConfig, source: str | None) -> Iterator[tuple[Storage, Contents]]:
    """A folder, a bucket or a name on the hub, ready to be read. None stands for the checkpoint of the flags."""
    with _open_storage(config, source) as storage:
        if source:
            _check_config(storage, config)
        with _downloaded(storage, contents := find_contents(storage), config) as local:
            if passed_over := contents.describe_passed_over():
                logger.warning("%s", passed_over)
            yield local, contents if local is storage else find_contents(local)


def _check_config(storage: Storage, config: VllmConfig) -> None:
    """Tensors of the right shapes may still be those of a model that computes something else."""
    if not (text := _config_in(storage)):
        return
    flags = config.model_config
    first = get_hf_file_to_dict(CONFIG_FILE, flags.model, flags.revision)  # as it was before any --hf-overrides
    served = model_spec(config)
    try:
        new = json.loads(text)
        if new == first:
            return
        model = read_model(new)
    except ValueError as fault:
        raise ValueError(f"Cannot use {storage.location}/{CONFIG_FILE}; correct or remove it. {fault}") from None
    known = [served]
    with suppress(ValueError):
        known.append(read_model(first or {}))
    for name in ARCHITECTURE:
        if all(getattr(model, name) != getattr(other, name) for other in known):
            raise ValueError(
                f"{storage.location}/{CONFIG_FILE} is of another model, with {name} {getattr(model, name)} in place "
                f"of {getattr(served, name)}; start a server on it."
            )


def _config_in(storage: Storage) -> bytes | None:
    if (file := Path(storage.location, CONFIG_FILE)).is_file():
        return file.read_bytes()
    size = storage.file_bytes().get(CONFIG_FILE)
    return read_each(storage, {CONFIG_FILE: size})[CONFIG_FILE] if size else None


def _model_in(contents: Contents | None, config: VllmConfig) -> ModelSpec:
    model = model_spec(config)
    if contents:
        with_draft = bool(config.num_speculative_tokens)
        if with_draft and contents.draft_fault:
            raise ValueError(contents.draft_fault)
        declared = replace(model, tied_embeddings=may_tie_embeddings(config))
        try:
            model = as_stored(declared, contents.tensors, with_draft=with_draft)
        except ValueError as fault:
            raise ValueError(f"{fault} {contents.describe_passed_over() or ''}".rstrip()) from None
        if modules := ", ".join(disagreements(declared, model)):
            _warn_once("The files decide the formats of %s: quantization_config gives others.", modules)
    return as_the_flag_asks(model, Settings.of(config).sizes.quantization)


def _open_storage(config: VllmConfig, other: str | None = None) -> AbstractContextManager[Storage]:
    """No weight is downloaded."""
    model = config.model_config
    source = other or model.model_weights or model.model  # for a bucket, `model` is the local copy of its small files
    if is_cloud_storage(source):
        return open_streamer(source)
    if Path(source).is_dir():
        return _open_folder(Path(source), config)
    if other and not HUB_NAME.fullmatch(other):
        raise ValueError(f"{other} is no folder on this host; give a checkpoint's folder, or a bucket's URL.")
    cache_dir = config.load_config.download_dir
    revision = None if other else model.revision
    return nullcontext(open_repository(source, revision=revision, cache_dir=cache_dir, token=model.hf_token))


def _open_folder(path: Path, config: VllmConfig) -> AbstractContextManager[Storage]:
    is_streamed = config.load_config.load_format == "runai_streamer"
    return open_streamer(str(path)) if is_streamed else nullcontext(Folder(path))


def _downloaded(storage: Storage, contents: Contents, config: VllmConfig) -> AbstractContextManager[Storage]:
    if isinstance(storage, Repository):
        return _open_folder(storage.download(contents.files).path, config)
    return nullcontext(storage)
