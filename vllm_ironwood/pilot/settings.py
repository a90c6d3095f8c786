"""The pilot file: what to send, to whom, what counts as good enough, and what an hour costs."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import pydantic
from pydantic import AfterValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from vllm_ironwood.pilot.reading import Fraction, Record, Text, checked, read_text, unique_keys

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


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise ValueError("should be the name of an environment variable, with no $, and not the key itself")
    return name


def _from_1_to(most: int) -> AfterValidator:
    """pydantic's own bounds would name only the end that was passed."""

    def check(count: int) -> int:
        if not 1 <= count <= most:
            raise ValueError(f"should be from 1 to {most:,}")
        return count

    return AfterValidator(check)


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
    share: Annotated[Fraction, Field(gt=0)] = 0.9  # of requests, that must meet all three
    recovery_minutes: PositiveFloat | None = None
    saving: Fraction = 0  # the least that is worth a move

    @pydantic.model_validator(mode="after")
    def _check_latency(self) -> Self:
        if not (self.first_token_seconds or self.tokens_per_second_per_user or self.end_to_end_seconds):
            raise ValueError("give first_token_seconds, tokens_per_second_per_user or end_to_end_seconds")
        return self


class Quality(Record):
    path: Text | None = None  # of questions; without it they are generated
    generated_questions: Annotated[int, _from_1_to(MOST_QUESTIONS)] | None = None
    max_tokens: PositiveInt = 1024
    max_drop: Fraction = 0.02  # in the fraction of right answers
    min_agreement: Fraction = 0  # the fraction of answers that must be the baseline's, word for word

    @pydantic.model_validator(mode="after")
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

    @pydantic.model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.optimistic > self.conservative:
            raise ValueError("the optimistic price is above the conservative one; swap them")
        return self


class Endpoint(Record):
    name: Text
    url: Annotated[Url, AfterValidator(lambda url: url.removesuffix("/chat/completions").removesuffix("/v1"))]
    model: Text
    chips: PositiveInt
    precision: Text
    price: Price
    accelerator: Text | None = None
    region: Text | None = None
    software: Text | None = None
    utilisation: Annotated[Fraction, Field(gt=0)] = 1  # the fraction of paid hours in which it carries such a load
    operator_hours_per_month: NonNegativeFloat = 0
    recovery_minutes: NonNegativeFloat | None = None
    api_key_env: Annotated[Text, AfterValidator(_variable_name)] | None = None
    metrics_url: Url | None = None
    extra_body: dict[str, pydantic.JsonValue] = Field(default_factory=dict)


class Pilot(Record):
    name: Text = "Pilot"
    workload: Annotated[Fixed | Agents | Trace, Field(discriminator="kind")]
    concurrency: Annotated[list[PositiveInt], Field(min_length=1), AfterValidator(lambda levels: sorted(set(levels)))]
    repeats: Annotated[int, _from_1_to(MOST_REPEATS)] = DEFAULT_REPEATS  # of each level
    goals: Goals
    error_budget: Fraction = 0.01
    quality: Quality = Quality()
    operator_dollars_per_hour: NonNegativeFloat | None = None
    endpoints: list[Endpoint]  # the first is the baseline

    @pydantic.field_validator("workload", mode="before")
    @classmethod
    def _check_kind(cls, given: Any) -> Any:
        workload = unique_keys(given.items()) if isinstance(given, dict) else {}
        if (kind := str(workload.get("kind")).strip().lower()) not in ("fixed", "agents", "trace"):
            raise ValueError(f"needs the key 'kind', as fixed, agents or trace; it has {workload.get('kind')!r}")
        return workload | {"kind": kind}

    @pydantic.model_validator(mode="after")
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
    text = read_text(path)
    is_toml = path.suffix.lower() == ".toml"
    try:
        given = tomllib.loads(text) if is_toml else YAML(typ="safe", pure=True).load(text)
    except (tomllib.TOMLDecodeError, YAMLError) as error:
        # The parser's own message quotes the line, which may hold a secret.
        mark = getattr(error, "problem_mark", None)
        fault = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else str(error)
        fault = fault.partition(" with value ")[0]
        raise ValueError(f"{path} is not valid {'TOML' if is_toml else 'YAML'}: {fault}") from None
    return checked(Pilot, given, source=str(path))
