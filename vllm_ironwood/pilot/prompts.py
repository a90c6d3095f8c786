"""A request, and the user's JSONL files of them: a trace, or questions."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from vllm_ironwood.pilot.reading import Record, Text, checked, plain_key, read_text, unique_keys

Message = dict[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool", "function")


@dataclass(frozen=True)
class Request:
    messages: list[Message]
    max_tokens: int
    exact: bool = False  # whether the answer is to run on to that length
    parameters: dict[str, Any] = field(default_factory=dict)
    expected: str | None = None  # what a right answer contains

    @property
    def options(self) -> dict[str, Any]:
        """The body's other fields."""
        return {"temperature": 0} | ({"ignore_eos": True} if self.exact else {}) | self.parameters

    def tagged(self, tag: str) -> "Request":
        """With `tag` before its first word, so that it shares a cached prefix only with others of that tag."""
        first, *rest = self.messages
        content = first.get("content") or ""
        content = f"{tag} {content}" if isinstance(content, str) else [{"type": "text", "text": tag}, *content]
        return replace(self, messages=[first | {"content": content}, *rest])


class _Line(Record):
    prompt: str | None = Field(None, min_length=1)
    messages: list[Message] | None = Field(None, min_length=1)

    @field_validator("messages")
    @classmethod
    def _check_messages(cls, given: list[Message] | None) -> list[Message] | None:
        messages = [unique_keys(message.items()) for message in given or []]
        for number, message in enumerate(messages, 1):
            message["role"] = str(message.get("role")).strip().lower()
            if message["role"] not in ROLES:
                raise ValueError(f'message {number} needs a "role", one of {", ".join(ROLES)}')
            if not isinstance(message.get("content"), str | list) and "tool_calls" not in message:
                raise ValueError(f'message {number} needs a "content" of text')
        return messages or None

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError('give either "prompt" or "messages"')
        return self

    @property
    def chat(self) -> list[Message]:
        return self.messages or [{"role": "user", "content": self.prompt}]


class _TraceLine(_Line):
    output_tokens: PositiveInt | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if sum(map(bool, (self.output_tokens, self.max_tokens, self.max_completion_tokens))) > 1:
            raise ValueError("give only one of output_tokens, max_tokens and max_completion_tokens")
        return self

    def request(self, *, max_tokens: int) -> Request:
        own = {"prompt", "messages", "output_tokens", "max_tokens", "max_completion_tokens"}
        return Request(
            self.chat,
            max_tokens=self.output_tokens or self.max_tokens or self.max_completion_tokens or max_tokens,
            exact=bool(self.output_tokens),
            parameters=self.model_dump(exclude=own, exclude_none=True),
        )


class _Question(_Line):
    expected: Annotated[Text | None, BeforeValidator(lambda given: str(given) if type(given) is int else given)] = None


def read_trace(path: Path, *, max_tokens: int, ignore_keys: Collection[str] = ()) -> list[Request]:
    try:
        return [line.request(max_tokens=max_tokens) for line in _lines(path, _TraceLine, ignore_keys)]
    except ValueError as error:
        hint = "\nTo leave a key out, list it in the workload's ignore_keys." if "unknown key" in str(error) else ""
        raise ValueError(f"{error}{hint}") from None


def read_questions(path: Path, *, max_tokens: int) -> list[Request]:
    return [Request(line.chat, max_tokens, expected=line.expected) for line in _lines(path, _Question, ())]


def _lines[L: _Line](path: Path, record: type[L], ignore_keys: Collection[str]) -> Iterator[L]:
    ignored = set(map(plain_key, ignore_keys))
    # Not splitlines(), which also splits at characters that a JSON string may hold.
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(path)), 1):
        if not line.strip():
            continue
        source = f"{path}, line {number}"
        try:
            given = json.loads(line, object_pairs_hook=partial(unique_keys, spell=str))
        except json.JSONDecodeError as error:
            fault = f"{error.msg} at column {error.colno}"
            raise ValueError(f"{source}: {fault}; put one JSON object on each line.") from None
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
        if isinstance(given, dict):
            given = {key: value for key, value in given.items() if plain_key(key) not in ignored}
        yield checked(record, given, source=source)
