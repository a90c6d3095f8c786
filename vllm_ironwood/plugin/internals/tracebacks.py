"""Shows a refused start as its message alone. vLLM has no error type for one, so this goes by where it was raised."""

import logging
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType

from vllm_ironwood.log import logger
from vllm_ironwood.plugin.config.refusals import message_of
from vllm_ironwood.plugin.internals.checks import require_source

ENGINE_FAILED = "Engine core initialization failed."  # how vLLM's error starts, once the engine has given its own
FRONTEND_CHECKS = {"validate_parsed_serve_args", "validate_api_server_args"}  # vLLM's, which run before ours

require_source("v1/engine/utils.py", ENGINE_FAILED, '"EngineCore"')
require_source("entrypoints/openai/models/serving.py", "def init_static_loras(")
require_source("entrypoints/common/cli_args.py", *(f"def {name}(" for name in FRONTEND_CHECKS))


def show_refusals_plainly() -> None:
    """For vLLM's commands, which catch nothing. It changes only how an error that ends the process is printed."""
    if getattr(sys.excepthook, "func", None) is not _print_error:
        sys.excepthook = partial(_print_error, sys.excepthook)


def _print_error(usual: Callable, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(trace)}
    if logger.isEnabledFor(logging.DEBUG):
        usual(kind, error, trace)
    elif isinstance(error, ValueError) and functions & {"create_engine_config", "init_static_loras"}:
        print(message_of(error), file=sys.stderr)
    elif isinstance(error, ValueError | TypeError | KeyError) and functions & FRONTEND_CHECKS:
        print(*error.args, file=sys.stderr)
    elif isinstance(error, RuntimeError) and str(error).startswith(ENGINE_FAILED):
        print(error, file=sys.stderr)
    else:
        usual(kind, error, trace)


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
