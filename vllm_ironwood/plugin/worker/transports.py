"""The receiving side of those of vLLM's weight transfer backends that need no CUDA. The trainer's side is vLLM's."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import Field
from vllm import envs
from vllm.config import VllmConfig

from vllm_ironwood.checkpoint.fingerprint import fingerprint
from vllm_ironwood.checkpoint.patches import Patch, Patched, digest_of, with_patches_of
from vllm_ironwood.checkpoint.update import Section
from vllm_ironwood.plugin.config.validation import find_faults
from vllm_ironwood.plugin.worker.checkpoint import open_source
from vllm_ironwood.plugin.worker.status import refusal
from vllm_ironwood.plugin.worker.updates import Stream, Updater


class Tensors(TypedDict):
    weights: Annotated[Any, "update_info needs 'weights': pairs of a name and a tensor."]


class PatchFolder(TypedDict):
    patch_dir: Annotated[str, "init_info needs 'patch_dir', the folder that the trainer publishes patches in."]
    base_version: NotRequired[Annotated[int, Field(ge=0), "'base_version' must be 0 or more, not $value."]]


class PatchVersion(TypedDict):
    version: Annotated[int, Field(ge=0), "update_info needs 'version', a whole number, and has $value."]


def _check(schema: type, given: Any, name: str) -> None:
    if faults := find_faults(schema, given, name):
        raise refusal(" ".join(faults))


class InProcess:
    """`inproc`: the trainer hands its tensors over by reference."""

    takes_drafts = True

    def __init__(self, updater: Updater, config: VllmConfig) -> None:
        self._updater = updater

    def connect(self, info: Any) -> None:
        if info != {}:
            raise refusal("The inproc backend takes an empty init_info.")

    def disconnect(self) -> None:
        """It keeps nothing between updates."""

    def start(self, section: Section) -> None:
        self._stream = Stream(self._updater, section)

    def receive(self, info: Any) -> None:
        with self._updater.stage():
            if faults := find_faults(Tensors, info, "update_info"):
                raise ValueError(" ".join(faults))
        self._stream.receive(info["weights"])

    def finish(self) -> None:
        self._stream.finish()


class SparseDisk:
    """`sparse_disk`: the trainer publishes each version's changes as a file. An update takes effect in `receive`."""

    takes_drafts = False

    def __init__(self, updater: Updater, config: VllmConfig) -> None:
        self._updater = updater
        self._config = config
        self._folder: Path | None = None
        self._base_version: int | None = None
        self._served_version = 0
        self._merged_version = 0
        self._patches: dict[str, Patch] = {}

    def connect(self, info: Any) -> None:
        _check(PatchFolder, info, "init_info")
        base_version = info.get("base_version", 0)
        if self._base_version not in (None, base_version):
            raise refusal(f"This server started from version {self._base_version}; give that as 'base_version'.")
        self.disconnect()
        self._folder = Path(info["patch_dir"])
        self._base_version = self._merged_version = base_version
        self._served_version = max(self._served_version, base_version)

    def disconnect(self) -> None:
        self._folder = None
        self._patches = {}

    def start(self, section: Section) -> None:
        if not self._folder:
            raise refusal("The server knows no folder of patches; call init_weight_transfer_engine first.")

    def receive(self, info: Any) -> None:
        assert self._folder
        _check(PatchVersion, info, "update_info")
        version = info["version"]
        if version < self._served_version:
            raise refusal(f"This server has had version {self._served_version}; send that one or a later one.")
        with ExitStack() as opened:
            with self._updater.stage():
                base, contents = opened.enter_context(open_source(self._config, None))
                patches = self._patches
                for number in range(self._merged_version + 1, version + 1):
                    file = self._folder / f"patch-{number:012d}.safetensors"
                    patches = with_patches_of(file, patches, contents.tensors)
                storage = Patched(base, contents.tensors, patches)
                update = self._updater.plan(storage, contents.tensors)
                origin = fingerprint(base) if self._updater.has_peers else ""
                if origin and patches:
                    origin += f", patched to {digest_of(patches)}"
            self._updater.apply(storage, update, origin)
        self._patches = patches
        self._merged_version = self._served_version = version

    def finish(self) -> None:
        """All is in place already."""


def transport_of(config: VllmConfig) -> type[InProcess | SparseDisk] | None:
    """Raise ValueError for one that cannot work here."""
    if not config.weight_transfer_config:
        return None
    backend = config.weight_transfer_config.backend
    if backend == "inproc":
        if envs.VLLM_ENABLE_V1_MULTIPROCESSING or config.parallel_config.nnodes > 1:
            raise ValueError(
                "The inproc backend needs the worker in the trainer's process; set VLLM_ENABLE_V1_MULTIPROCESSING=0 "
                "and use one host, or use the sparse_disk backend or reload_weights."
            )
        return InProcess
    if backend != "sparse_disk":
        raise ValueError(
            f"vllm-ironwood lacks the weight transfer backend {backend!r}: only inproc and sparse_disk need no CUDA "
            "and no torch model. Name one of those in --weight-transfer-config, or remove it and call reload_weights."
        )
    if config.load_config.load_format == "dummy":
        raise ValueError("The sparse_disk backend patches the checkpoint's own files; remove --load-format dummy.")
    return SparseDisk
