"""Keeps compiled programs in a folder, which several servers and several versions may share.

An entry is `SUBJECT/NAME.TOOLCHAIN.program`, where SUBJECT and TOOLCHAIN are digests of the key's two parts. It
holds one line of JSON, with the format, the key and a digest of the rest; and then the program as JAX serialises it.
"""

import json
import pickle
import uuid
import zlib
from pathlib import Path

import jax
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh
from jax.stages import Compiled
from jax.tree_util import PyTreeDef

from vllm_ironwood.compilation.cache_key import digest, subject, toolchain
from vllm_ironwood.compilation.lowering import Lower, compile_program
from vllm_ironwood.costs.memory import MemoryPlan
from vllm_ironwood.log import logger
from vllm_ironwood.specs import Deployment

FORMAT = 1


class ProgramCache:
    def __init__(self, folder: Path, deployment: Deployment, mesh: Mesh, memory: MemoryPlan) -> None:
        self._devices = list(mesh.devices.flat)
        self._can_store = deployment.kernels != "interpret"  # its programs call back into this very process
        self._subject = subject(deployment, mesh, memory)
        self._toolchain = {"format": str(FORMAT), **toolchain(mesh)}
        self.folder = folder / digest(json.dumps(self._subject).encode())
        self.loaded: list[str] = []
        self.compiled: list[str] = []
        if jax.config.jax_compilation_cache_dir and jax.config.jax_enable_compilation_cache:
            # A program that JAX has loaded from its cache serialises without its code, at least on a CPU.
            logger.info("Turning JAX's compilation cache off: programs are kept in %s.", folder)
            jax.config.update("jax_enable_compilation_cache", False)
            compilation_cache.reset_cache()

    def get(self, name: str, lower: Lower) -> Compiled:
        """Load the program, or else compile and store it. No fault of the folder stops a server."""
        if program := self._load(name):
            self.loaded.append(name)
            return program
        program = compile_program(name, lower)
        self.compiled.append(name)
        if not self._can_store:
            return program
        try:
            self.store(name, program)
        except OSError as error:
            logger.warning('Cannot store %s (%s); give "compile_cache" a folder that can be written.', name, error)
        if jax.process_count() > 1 and self._devices[0].platform == "cpu":
            # Another simulated host may have loaded it, and the collectives of a loaded and a fresh program never meet.
            return self._deserialise(*serialize_executable.serialize(program))
        return program

    def store(self, name: str, program: Compiled) -> None:
        """An entry appears whole or not at all, and of two writers the later one wins."""
        payload = zlib.compress(pickle.dumps(serialize_executable.serialize(program)), level=1)
        self.folder.mkdir(parents=True, exist_ok=True)
        temporary = self.folder / f".{uuid.uuid4().hex}"
        try:
            temporary.write_bytes(self._header(name, payload) + b"\n" + payload)
            temporary.replace(self._path(name))
        finally:
            temporary.unlink(missing_ok=True)

    def _load(self, name: str) -> Compiled | None:
        path = self._path(name)
        try:
            header, _, payload = path.read_bytes().partition(b"\n")
            if header != self._header(name, payload):
                raise ValueError("it is damaged or cut short")
            return self._deserialise(*pickle.loads(zlib.decompress(payload)))
        except FileNotFoundError:
            self._warn_if_stale(name)
        except Exception as error:  # unpickling and the runtime raise errors of many kinds
            logger.warning("Compiling %s again, because %s cannot be used: %s", name, path, error)
        return None

    def _deserialise(self, executable: bytes, takes: PyTreeDef, returns: PyTreeDef) -> Compiled:
        client = self._devices[0].client
        return serialize_executable.deserialize_and_load(executable, takes, returns, client, self._devices)

    def _warn_if_stale(self, name: str) -> None:
        """Another toolchain's entry is left for the server that made it, which may come back."""
        for path in self.folder.glob(f"{name}.*.program"):
            try:
                with path.open("rb") as file:
                    theirs = json.loads(file.readline())["toolchain"]
                changed = [key for key, value in self._toolchain.items() if theirs.get(key) != value]
            except (OSError, ValueError, LookupError, TypeError, AttributeError):
                continue
            if changed:
                logger.warning("Compiling %s again: its stored program is stale, in %s.", name, ", ".join(changed))
                return

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.{digest(json.dumps(self._toolchain).encode())}.program"

    def _header(self, name: str, payload: bytes) -> bytes:
        header = {"name": name, "subject": self._subject, "toolchain": self._toolchain, "digest": digest(payload)}
        return json.dumps(header).encode()
