"""Gathers the reasons why a server cannot start into one message, and shows it without a traceback."""

import logging
import multiprocessing
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType

from pydantic import ValidationError
from vllm.logger import init_logger

ENGINE_FAILED = "Engine core initialization failed."  # how vLLM's error starts, once the engine has given its own
FRONTEND_CHECKS = {"validate_parsed_serve_args", "validate_api_server_args"}  # vLLM's, which run before ours

logger = init_logger("vllm.ironwood")


class Refusals:
    def __init__(self) -> None:
        self._messages: list[str] = []

    def add(self, message: str) -> None:
        if message not in self._messages:
            self._messages.append(message)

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


def show_refusals_plainly() -> None:
    """For vLLM's commands, which catch nothing. It changes only how an error that ends the process is printed."""
    if not isinstance(sys.excepthook, _PlainRefusals):
        sys.excepthook = _PlainRefusals()


class _PlainRefusals:
    def __init__(self) -> None:
        self._usual = sys.excepthook

    def __call__(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(trace)}
        if logger.isEnabledFor(logging.DEBUG):
            self._usual(kind, error, trace)
        elif isinstance(error, ValueError) and "create_engine_config" in functions:
            print(message_of(error), file=sys.stderr)
        elif isinstance(error, ValueError | TypeError | KeyError) and functions & FRONTEND_CHECKS:
            print(*error.args, file=sys.stderr)
        elif isinstance(error, RuntimeError) and str(error).startswith(ENGINE_FAILED):
            print(error, file=sys.stderr)
        else:
            self._usual(kind, error, trace)


@contextmanager
def refusal_ends_the_engine() -> Iterator[None]:
    """For what only the devices can tell. In an engine's own process vLLM would log two tracebacks, and then exit."""
    try:
        yield
    except ValueError as error:
        is_engine = multiprocessing.current_process().name == "EngineCore"
        if not (is_engine and _is_refusal(error)) or logger.isEnabledFor(logging.DEBUG):
            raise
        logger.error("%s", error)
        raise SystemExit(1) from None


def _is_refusal(error: ValueError) -> bool:
    """A library's error needs its traceback, and so does one of ours that reports a library's."""
    *_, (origin, _) = traceback.walk_tb(error.__traceback__)
    return origin.f_globals["__name__"].startswith("vllm_ironwood.") and error.__cause__ is None
