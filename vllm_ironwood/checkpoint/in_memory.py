"""Weights that a trainer hands over as named arrays: all at once, or one after another."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from vllm_ironwood.checkpoint.headers import DTYPE_NAMES, Header, StoredTensor
from vllm_ironwood.checkpoint.inventory import ONE_MODEL, UNUSED
from vllm_ironwood.checkpoint.parts import Part
from vllm_ironwood.checkpoint.pieces import Piece
from vllm_ironwood.checkpoint.storage import READ_THREADS, Read
from vllm_ironwood.checkpoint.update import OTHER_FORMAT, Section, ServedModel, Update
from vllm_ironwood.specs.weights import EMBEDDING_NAME, HEAD_NAME

TABLES = (EMBEDDING_NAME, HEAD_NAME)

type Place = tuple[str, int | None]  # a piece's path and layer


@dataclass
class Memory:
    """A `Storage` in which each tensor is a file of its own."""

    location: str = "the trainer's tensors"
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    header: Header = field(default_factory=dict)  # it outlasts the arrays

    def add(self, name: str, array: np.ndarray) -> StoredTensor:
        if name in self.header:
            raise ValueError(f"{name} came twice; send each tensor once in an update.")
        self.arrays[name] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self.header[name] = StoredTensor(name, 0, DTYPE_NAMES[array.dtype], array.shape)
        return self.header[name]

    def file_bytes(self) -> dict[str, int]:
        return {name: len(array) for name, array in self.arrays.items()}

    def read(self, reads: Sequence[Read]) -> None:
        with ThreadPoolExecutor(READ_THREADS) as threads:
            list(threads.map(self._read_one, reads))

    def _read_one(self, read: Read) -> None:
        read.out[:] = self.arrays[read.file][read.offset_bytes : read.offset_bytes + len(read.out)]


class Arrivals:
    """Gathers tensors that come in any order into pieces, and keeps each only until its pieces have been placed."""

    def __init__(self, model: ServedModel) -> None:
        self.memory = Memory()
        self.tensors: Header = {}  # by our names
        self._model = model
        self._uses: dict[str, list[tuple[int, Part]]] = defaultdict(list)  # by name: which accepted pieces, and as what
        self._missing = Counter[int]()
        self._placed: set[Place] = set()
        self._awaited: dict[str, set[Place]] = {}  # by each array that is kept
        for index, piece in enumerate(model.accepted):
            for names, part, _ in piece.arrays.values():
                self._missing[index] += len(names)
                for name in names:
                    self._uses[name].append((index, part))
        if model.may_tie:  # either table may stand for both, which shows only at the end
            tables = self._uses[EMBEDDING_NAME] + self._uses[HEAD_NAME]
            self._uses |= dict.fromkeys(TABLES, tables)
            self._missing.update({index: len(TABLES) for index, _ in tables})

    def add(self, name: str, array: np.ndarray) -> list[Piece]:
        """Return the pieces that it completes. Place them and call `release`, before `array` can change."""
        uses = []
        for own_name, tensor in self._model.rename({name: self.memory.add(name, array)}).items():
            if (other := self.tensors.setdefault(own_name, tensor)) is not tensor:
                raise ValueError(f"{other.stored_name} and {name} stand for the same weight; send only one.")
            uses += self._fitting(own_name, tensor)
        self._missing.subtract(uses)
        pieces = {index: self._model.accepted[index] for index in uses}
        self._awaited[name] = {(piece.path, piece.layer) for piece in pieces.values()}
        return [piece for index, piece in pieces.items() if not self._missing[index]]

    def release(self, name: str, placed: Collection[Piece]) -> None:
        """A trainer may use the array of this name for its next tensor, so it is copied if it has to wait."""
        places = {(piece.path, piece.layer) for piece in placed}
        self._placed |= places
        for kept in list(self._awaited) if placed else [name]:
            self._awaited[kept] -= places
            if not self._awaited[kept]:
                del self._awaited[kept], self.memory.arrays[kept]
        if name in self._awaited:
            self.memory.arrays[name] = self.memory.arrays[name].copy()

    def rest(self, *, required: Collection[Section]) -> Update:
        """What is still to be placed, once all has come. Raise ValueError if anything is missing."""
        update = self._model.plan(self.memory, self.tensors, required=required)
        return replace(update, pieces=[own for own in update.pieces if (own.path, own.layer) not in self._placed])

    def _fitting(self, name: str, tensor: StoredTensor) -> list[int]:
        uses = self._uses.get(name, [])
        fitting = [index for index, part in uses if part.fits(tensor)]
        if fitting or (not uses and UNUSED.fullmatch(name)):
            return fitting
        if not uses:
            raise ValueError(f"The model has no place for the tensor {tensor.stored_name}; {_remedy_for(name)}.")
        if shapes := [list(part.shape) for _, part in uses if tensor.dtype in part.dtypes]:
            whose = "has" if tensor.shape == self.memory.header[tensor.file].shape else "gives each expert"
            fault = f"{whose} the shape {list(tensor.shape)}, not {shapes[0]}"
            raise ValueError(f"{tensor.stored_name} {fault}; {ONE_MODEL}.")
        dtypes = " or ".join(dict.fromkeys(dtype for _, part in uses for dtype in part.dtypes))
        raise ValueError(f"{tensor.stored_name} is {tensor.dtype}, not {dtypes}; {OTHER_FORMAT}.")


def _remedy_for(name: str) -> str:
    is_of_an_adapter = ".lora_" in name or ".base_layer." in name
    return "send the tensors of PEFT's merge_and_unload()" if is_of_an_adapter else ONE_MODEL
