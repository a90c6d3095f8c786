"""Holds new weights against the model that is being served, before any of them is placed."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np

from vllm_ironwood.checkpoint.headers import DTYPES, Header, StoredTensor
from vllm_ironwood.checkpoint.inventory import encodings_in
from vllm_ironwood.checkpoint.names import rename
from vllm_ironwood.checkpoint.parts import FLOATS
from vllm_ironwood.checkpoint.pieces import Piece, accepted_pieces, pieces_of
from vllm_ironwood.checkpoint.storage import Read, Storage
from vllm_ironwood.model.shapes import Shapes
from vllm_ironwood.specs import WeightSpec
from vllm_ironwood.specs.quantization import DRAFT
from vllm_ironwood.specs.weights import EMBEDDING_NAME, HEAD_NAME

COMPARED_BYTES = 2**26  # at a time
OTHER_FORMAT = "send them in the formats that the server started with, or start a server on this checkpoint"


class Section(StrEnum):
    """An update has all of a section or none of it. Trainers often have only the first."""

    TEXT = "the language model"
    DRAFT = "the draft head"
    VISION = "the vision tower"
    CACHE_SCALES = "the KV cache's scales"

    @classmethod
    def of(cls, weight: WeightSpec) -> "Section":
        if weight.path.startswith(DRAFT):
            return cls.DRAFT
        if weight.path.startswith("vision."):
            return cls.VISION
        return cls.TEXT if weight.default is None else cls.CACHE_SCALES

    @classmethod
    def of_tensor(cls, name: str) -> "Section":
        if name.startswith("mtp."):
            return cls.DRAFT
        if name.startswith("visual."):
            return cls.VISION
        return cls.CACHE_SCALES if name.endswith((".k_scale", ".v_scale")) else cls.TEXT


@dataclass(frozen=True)
class Update:
    tensors: Header  # by our names
    pieces: list[Piece]
    sections: set[Section]


@dataclass(frozen=True)
class ServedModel:
    shapes: Shapes
    may_tie: bool  # whether the config ties the embeddings, even if the first checkpoint stored both

    @cached_property
    def section_by_path(self) -> dict[str, Section]:
        return {weight.path: Section.of(weight) for weight in self.shapes.deployment.weights}

    @cached_property
    def accepted(self) -> list[Piece]:
        """Every piece, in each encoding that a program was prepared for."""
        return [piece for weight in self.shapes.deployment.weights for piece in accepted_pieces(weight, self.shapes)]

    def rename(self, stored: Mapping[str, StoredTensor]) -> Header:
        deployment = self.shapes.deployment
        return rename(stored, deployment.model, with_draft=bool(deployment.drafts))

    def plan(self, storage: Storage, renamed: Header, *, required: Collection[Section]) -> Update:
        """Raise ValueError unless the tensors make up the `required` sections, and any other that they touch."""
        deployment = self.shapes.deployment
        tensors = self._with_ties(storage, renamed)
        sections = {*required, *map(Section.of_tensor, tensors)} & set(self.section_by_path.values())
        weights = [weight for weight in deployment.weights if Section.of(weight) in sections]
        if not deployment.model.quantization.declared:
            _refuse_quantised(tensors)
        quantization = encodings_in(tensors, deployment.model, weights)
        pieces = [piece for weight in weights for piece in pieces_of(weight, self.shapes, quantization)]
        prepared = {(piece.path, piece.encoding) for piece in self.accepted}
        for piece in pieces:
            if (piece.path, piece.encoding) not in prepared:
                name = tensors[piece.arrays["values"].names[0]].stored_name
                held = deployment.form(piece.path)
                raise ValueError(f"{name} is {piece.encoding}, and the server holds it as {held}; {OTHER_FORMAT}.")
        return Update(tensors, pieces, sections)

    def _with_ties(self, storage: Storage, renamed: Header) -> Header:
        """`named_parameters()` gives one name of a tied pair, and `state_dict()` both."""
        tables = [renamed[name] for name in (EMBEDDING_NAME, HEAD_NAME) if name in renamed]
        if not self.shapes.deployment.model.tied_embeddings:
            is_shared = self.may_tie and len(tables) == 1
            return renamed | dict.fromkeys((EMBEDDING_NAME, HEAD_NAME), tables[0]) if is_shared else renamed
        if len(tables) == 2 and not _are_equal(storage, *tables):
            raise ValueError(
                f"{tables[1].stored_name} differs from {tables[0].stored_name}, and the server holds one table for "
                'both; send only one, or start the server with "tie_word_embeddings": false.'
            )
        others = {name: tensor for name, tensor in renamed.items() if name != HEAD_NAME}
        return others | {EMBEDDING_NAME: tables[0]} if tables else others


def _refuse_quantised(tensors: Header) -> None:
    for name, tensor in tensors.items():
        if name.endswith("weight") and tensor.dtype not in FLOATS:
            raise ValueError(f"{tensor.stored_name} is stored as {tensor.dtype}, which is quantised; {OTHER_FORMAT}.")


def _are_equal(storage: Storage, one: StoredTensor, other: StoredTensor) -> bool:
    if (one.dtype, one.shape) != (other.dtype, other.shape) or one.dtype not in DTYPES:
        return False
    size_bytes = math.prod(one.shape) * DTYPES[one.dtype].itemsize
    for start in range(0, size_bytes, COMPARED_BYTES):
        length = min(COMPARED_BYTES, size_bytes - start)
        reads = [Read(own.file, own.offset_bytes + start, np.empty(length, np.uint8)) for own in (one, other)]
        storage.read(reads)
        if not np.array_equal(reads[0].out, reads[1].out):
            return False
    return True
