"""The connector's figures, on their way to the log and to Prometheus."""

from collections.abc import Mapping
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

PREFIX = "vllm:ironwood_"
HOST_BYTES = "host_cache_bytes"  # the one gauge
ROUTES = ("stored", "restored", "sent", "received")
CAUSES = ("not_stored", "declined", "expired", "not_sent", "not_received")
NOT_STORED, DECLINED, EXPIRED, NOT_SENT, NOT_RECEIVED = CAUSES
# By name: the meaning, and the label's name. A figure's key is the name, a slash and the label's value.
COUNTERS = {
    "cache_moves": ("Prefixes that were moved whole, each with one recurrent state.", "route"),
    "cache_moved_pages": ("The pages of those prefixes.", "route"),
    "cache_moved_bytes": ("The bytes of their pages and states.", "route"),
    "cache_move_seconds": ("The time from each of those moves' start to its end, added up.", "route"),
    "cache_losses": ("Prefixes that were not moved.", "cause"),
}


class Counts(KVConnectorStats):
    """What has been counted since the last report."""

    def add(self, key: str, amount: float = 1) -> None:
        self.data[key] = amount if key == HOST_BYTES else self.data.get(key, 0) + amount

    def add_move(self, route: str, *, pages: int, size_bytes: int, seconds: float) -> None:
        figures = {"moves": 1, "moved_pages": pages, "moved_bytes": size_bytes, "move_seconds": seconds}
        for name, amount in figures.items():
            self.add(f"cache_{name}/{route}", amount)

    def add_loss(self, cause: str) -> None:
        self.add(f"cache_losses/{cause}")

    def take(self) -> "Counts":
        taken = Counts(self.data)
        self.reset()
        return taken

    def reset(self) -> None:
        self.data: dict[str, float] = {}

    def aggregate(self, other: KVConnectorStats) -> "Counts":
        for key, amount in other.data.items():
            self.add(key, amount)
        return self

    def reduce(self) -> dict[str, float]:
        return {key: round(amount, 3) for key, amount in sorted(self.data.items())}

    def is_empty(self) -> bool:
        return not self.data


class Prometheus(KVConnectorPromMetrics):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        (engine,) = self.per_engine_labelvalues.values()
        self._host_bytes = self._gauge_cls(
            PREFIX + HOST_BYTES, "Pages and states in host memory.", self._labelnames, multiprocess_mode="mostrecent"
        ).labels(*engine)
        self._counters: dict[str, Any] = {}
        for name, (meaning, label) in COUNTERS.items():
            counter = self._counter_cls(PREFIX + name, meaning, [*self._labelnames, label])
            values = ROUTES if label == "route" else CAUSES
            self._counters |= {f"{name}/{value}": counter.labels(*engine, value) for value in values}

    def observe(self, transfer_stats_data: Mapping[str, float], engine_idx: int = 0) -> None:
        for key, amount in transfer_stats_data.items():
            if key == HOST_BYTES:
                self._host_bytes.set(amount)
            else:
                self._counters[key].inc(amount)
