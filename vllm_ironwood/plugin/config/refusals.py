"""Gathers the reasons why a server cannot start into one message."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class Refusals:
    def __init__(self) -> None:
        self._messages: list[str] = []

    def add(self, *messages: str) -> None:
        self._messages = list(dict.fromkeys([*self._messages, *messages]))

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """A ValueError ends only the block."""
        try:
            yield
        except ValueError as refusal:
            self.add(message_of(refusal))

    def raise_together(self) -> None:
        if len(self._messages) == 1:
            raise ValueError(self._messages[0])
        if self._messages:
            heading = f"vllm-ironwood cannot start, for {len(self._messages)} reasons:"
            raise ValueError("\n  - ".join([heading, *self._messages]))


def message_of(error: BaseException) -> str:
    """pydantic wraps an error that arises in vLLM's configuration in a dump of the whole input."""
    if not isinstance(error, ValidationError):
        return str(error)
    faults = [(*map(str, fault["loc"]), fault["msg"].removeprefix("Value error, ")) for fault in error.errors()]
    return "; ".join(map(": ".join, faults))
