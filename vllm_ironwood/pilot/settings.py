"""The pilot file: what to send, to whom, what counts as good enough, and what an hour costs."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from vllm_ironwood.pilot.reading import Record, Share, Text, checked, plain_keys, read_text

PRICES = ("conservative", "optimistic")
HOURS_PER_MONTH = 730
DEFAULT_REPEATS = 6  # two or three endpoints then go first equally often
MOST_REPEATS = 50
DEFAULT_QUESTIONS = 500  # enough to show a drop of under 2 points between equals that differ on a few answers
MOST_QUESTIONS = 10_000


def _web_address(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("should be of the form http://HOST:PORT")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError("may hold no password or query, because reports show it; give a key through api_key_env")
    return url.rstrip("/")


Url = Annotated[Text, AfterValidator(_web_address)]


class Fixed(Record):
    kind: Literal["fixed"]
    input_tokens: PositiveInt
    output_tokens: PositiveInt
    rounds: PositiveInt = 10  # requests, as a multiple of the concurrency


class Agents(Record):
    kind: Literal["agents"]
    shared_tokens: PositiveInt  # the instructions that all conversations start with
    turns: PositiveInt
    turn_tokens: PositiveInt
    output_tokens: PositiveInt
    sub_agents: NonNegativeInt = 0  # in a burst
    burst_every: PositiveInt = 4  # conversations
    rounds: PositiveInt = 2  # conversations, as a multiple of the concurrency


class Trace(Record):
    kind: Literal["trace"]
    path: Text
    max_tokens: PositiveInt = 1024  # for a line that gives no length
    ignore_keys: tuple[Text, ...] = ()


class Goals(Record):
    first_token_seconds: PositiveFloat | None = None
    tokens_per_second_per_user: PositiveFloat | None = None
    end_to_end_seconds: PositiveFloat | None = None
    share: Annotated[Share, Field(gt=0)] = 0.9  # of requests, that must meet all three
    recovery_minutes: PositiveFloat | None = None
    saving: Share = 0  # the least that is worth a move

    @model_validator(mode="after")
    def _check_latency(self) -> Self:
        if not (self.first_token_seconds or self.tokens_per_second_per_user or self.end_to_end_seconds):
            raise ValueError("give first_token_seconds, tokens_per_second_per_user or end_to_end_seconds")
        return self


class Quality(Record):
    path: Text | None = None  # of questions; without it they are generated
    generated_questions: int | None = None
    max_tokens: PositiveInt = 1024
    max_drop: Share = 0.02  # in the share of right answers
    min_agreement: Share = 0  # the share of answers that must be the baseline's, word for word

    @field_validator("generated_questions")
    @classmethod
    def _check_count(cls, count: int | None) -> int | None:
        if count is not None and not 1 <= count <= MOST_QUESTIONS:
            raise ValueError(f"should be from 1 to {MOST_QUESTIONS:,}")
        return count

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.path and self.generated_questions:
            raise ValueError("with a path no questions are generated; remove path or generated_questions")
        return self

    @property
    def how_to_ask_more(self) -> str:
        if self.path:
            return "add some to the file in quality.path"
        if self.generated_questions == MOST_QUESTIONS:
            return "give your own in quality.path"
        return f"raise quality.generated_questions, up to {MOST_QUESTIONS:,}"


class Price(Record):
    """Dollars per chip-hour."""

    conservative: PositiveFloat
    optimistic: PositiveFloat

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.optimistic > self.conservative:
            raise ValueError("the optimistic price is above the conservative one; swap them")
        return self


class Endpoint(Record):
    name: Text
    url: Url
    model: Text
    chips: PositiveInt
    precision: Text
    price: Price
    accelerator: Text | None = None
    region: Text | None = None
    software: Text | None = None
    utilisation: Annotated[Share, Field(gt=0)] = 1  # the share of paid hours in which it carries such a load
    operator_hours_per_month: NonNegativeFloat = 0
    recovery_minutes: NonNegativeFloat | None = None
    api_key_env: Text | None = None
    metrics_url: Url | None = None
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("url")
    @classmethod
    def _drop_route(cls, url: str) -> str:
        return url.removesuffix("/chat/completions").removesuffix("/v1")

    @field_validator("api_key_env")
    @classmethod
    def _check_variable(cls, name: str | None) -> str | None:
        if name and not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError("should be the name of an environment variable, with no $, and not the key itself")
        return name


class Pilot(Record):
    name: Text = "Pilot"
    workload: Annotated[Fixed | Agents | Trace, Field(discriminator="kind")]
    concurrency: list[PositiveInt] = Field(min_length=1)
    repeats: int = DEFAULT_REPEATS  # of each level
    goals: Goals
    error_budget: Share = 0.01
    quality: Quality = Quality()
    operator_dollars_per_hour: NonNegativeFloat | None = None
    endpoints: list[Endpoint]  # the first is the baseline

    @field_validator("workload", mode="before")
    @classmethod
    def _check_kind(cls, given: Any) -> Any:
        workload = plain_keys(given.items()) if isinstance(given, dict) else {}
        if (kind := str(workload.get("kind")).strip().lower()) not in ("fixed", "agents", "trace"):
            raise ValueError(f"needs the key 'kind', as fixed, agents or trace; it has {workload.get('kind')!r}")
        return workload | {"kind": kind}

    @field_validator("concurrency")
    @classmethod
    def _order_levels(cls, levels: list[int]) -> list[int]:
        return sorted(set(levels))

    @field_validator("repeats")
    @classmethod
    def _check_repeats(cls, repeats: int) -> int:
        if not 1 <= repeats <= MOST_REPEATS:
            raise ValueError(f"should be from 1 to {MOST_REPEATS}")
        return repeats

    @model_validator(mode="after")
    def _check_endpoints(self) -> Self:
        names = [endpoint.name for endpoint in self.endpoints]
        if len(names) < 2:
            raise ValueError("endpoints: list the baseline, then at least one to compare with it")
        for endpoint in self.endpoints:
            if names.count(endpoint.name) > 1:
                raise ValueError(f"two endpoints are named {endpoint.name!r}; rename one")
            if endpoint.operator_hours_per_month and self.operator_dollars_per_hour is None:
                raise ValueError(f"{endpoint.name!r} has operator hours; add operator_dollars_per_hour to price them")
            if self.goals.recovery_minutes and endpoint.recovery_minutes is None:
                raise ValueError(f"the goals limit the time to recover; add recovery_minutes to {endpoint.name!r}")
        return self

    @property
    def baseline(self) -> Endpoint:
        return self.endpoints[0]

    def dollars_per_busy_hour(self, endpoint: Endpoint, price: str) -> float:
        """Idle hours are paid for too, so the busy ones carry their cost."""
        operators = endpoint.operator_hours_per_month * (self.operator_dollars_per_hour or 0) / HOURS_PER_MONTH
        return (endpoint.chips * getattr(endpoint.price, price) + operators) / endpoint.utilisation


def read_pilot(path: Path) -> Pilot:
    text, is_toml = read_text(path), path.suffix.lower() == ".toml"
    try:
        given = tomllib.loads(text) if is_toml else YAML(typ="safe", pure=True).load(text)
    except (tomllib.TOMLDecodeError, YAMLError) as error:
        # The parser's own message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        fault = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else str(error)
        fault = fault.partition(" with value ")[0]
        raise ValueError(f"{path} is not valid {'TOML' if is_toml else 'YAML'}: {fault}") from None
    return checked(Pilot, given, source=str(path))
