"""What the ranks' connectors ask of the worker in a step, and what it reports back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata

from vllm_ironwood.plugin.transfer.handover.params import Source
from vllm_ironwood.runner.host.mover import BlockIds


class Key(NamedTuple):
    """Of a block in host memory: a page, or the state at its end."""

    block_hash: bytes
    is_state: bool


@dataclass(frozen=True)
class Job:
    name: str  # a load has its request's
    block_ids: BlockIds
    route: ClassVar[str]  # its label in the metrics


@dataclass(frozen=True)
class Store(Job):
    keys: Sequence[Key]
    route = "stored"


@dataclass(frozen=True)
class Restore(Job):
    keys: Sequence[Key]
    route = "restored"


@dataclass(frozen=True)
class Offer(Job):
    ticket: str
    route = "sent"


@dataclass(frozen=True)
class Collect(Job):
    source: Source
    first_page: int  # of the prompt's, the one that goes to the first of the block ids
    route = "received"


class Notice(NamedTuple):
    """To a prefill server, about prompts that it has on offer."""

    action: Literal["renew", "decline"]
    host: str
    port: int
    tickets: list[str]


@dataclass
class Lost(Exception):
    """The end of a job that moved nothing."""

    cause: str  # one of the metrics' losses
    message: str  # empty if nothing is amiss


@dataclass
class Orders(KVConnectorMetadata):
    """A job starts after the step that carries it, so it may read what that step writes."""

    evicted: list[Key] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)


@dataclass
class Report(KVConnectorWorkerMetadata):
    ended: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # why a request's prompt did not arrive

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.ended + other.ended, self.failures | other.failures)
