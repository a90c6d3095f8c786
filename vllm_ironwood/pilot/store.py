"""Keeps each finished run in a file of its own, named after all that could change its result.

Prices and goals are not among that, so they can be changed and the same runs judged again. No run is ever overwritten.
"""

import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from vllm_ironwood.pilot.prompts import Request
from vllm_ironwood.pilot.settings import Endpoint
from vllm_ironwood.pilot.workload import Workload

FORMAT_VERSION = 1
DEPLOYMENT_KEYS = {"name", "url", "model", "chips", "accelerator", "region", "precision", "software", "extra_body"}


class RunKey(NamedTuple):
    """Names a run."""

    endpoint: Endpoint
    level: int | None  # a concurrency, or None for the questions
    repeat: int = 1

    @property
    def title(self) -> str:
        return f"{self.level} at once, repeat {self.repeat}" if self.level else "questions"


class Outcome(BaseModel):
    """Of one request."""

    error: str | None
    input_tokens: int
    output_tokens: int
    first_token_seconds: float
    end_to_end_seconds: float
    answer: str | None = None  # kept only for questions


class Run(BaseModel):
    format_version: int = FORMAT_VERSION
    conditions: dict[str, Any]
    repeat: int | None = None  # from 1; a run with no number is the first
    finished: str  # ISO 8601
    tool: str
    checkpoint: str | None
    summary: dict[str, float]  # the load tool's own figures, under its own names
    outcomes: list[Outcome]
    short_answers: int  # that were to have an exact length, and ended before it
    cache_queried_tokens: float | None
    cache_hit_tokens: float | None
    cache_transferred_tokens: float | None = None  # that came by KV transfer


@dataclass(frozen=True)
class Store:
    folder: Path
    trace_digest: str
    questions_digest: str
    workload: dict[str, Any]

    @classmethod
    def of(cls, folder: Path, workload: Workload) -> "Store":
        def digest(requests: list[Request]) -> str:
            return _digest([asdict(request) | {"expected": None} for request in requests])

        settings = workload.settings.model_dump(exclude={"path", "ignore_keys", "max_tokens"})  # the digest has these
        return cls(folder, digest(workload.trace), digest(workload.questions), settings)

    def conditions(self, endpoint: Endpoint, level: int | None) -> dict[str, Any]:
        deployment = {"endpoint": endpoint.model_dump(include=DEPLOYMENT_KEYS)}
        if level is None:
            return deployment | {"questions": self.questions_digest}
        return deployment | {"workload": self.workload, "trace": self.trace_digest, "concurrency": level}

    def path(self, key: RunKey) -> Path:
        endpoint, level, repeat = key
        name = re.sub(r"[^a-z0-9]+", "-", endpoint.name.lower()).strip("-")[:40] or "endpoint"
        suffix = f"-repeat-{repeat}" if repeat > 1 else ""
        return self.folder / f"{name}-{level or 'quality'}-{_digest(self.conditions(endpoint, level))}{suffix}.json"

    def load(self, key: RunKey) -> Run | None:
        if not (path := self.path(key)).exists():
            return None
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["format_version"]) == FORMAT_VERSION:
                return Run.model_validate(stored)
        except (json.JSONDecodeError, UnicodeDecodeError, ValidationError, KeyError, TypeError):
            raise ValueError(f"{path} is damaged; move it away, and that run will be measured again.") from None
        raise ValueError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}; "
            "upgrade vllm-ironwood, or give another --out."
        )

    def save(self, key: RunKey, run: Run) -> None:
        path = self.path(key)
        with (partial := path.with_suffix(".partial")).open("w", encoding="utf-8") as file:
            json.dump(run.model_dump(), file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
