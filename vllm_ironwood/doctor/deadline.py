"""Ends the process if some work takes too long. Nothing else can take a thread back from a device that hangs."""

import faulthandler
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

GRACE_SECONDS = 15
STANDARD_ERROR = 2  # `sys.stderr` may have been replaced by something that is no file


@contextmanager
def deadline(seconds: float, on_timeout: Callable[[], None]) -> Iterator[None]:
    """An orderly exit would wait for the devices, so there is none. Deadlines do not nest."""

    def end() -> None:
        try:
            on_timeout()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(1)

    timer = threading.Timer(seconds, end)
    timer.daemon = True
    timer.start()
    # If the thread that is stuck holds the interpreter's lock, the timer never runs. This needs no lock.
    faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, file=STANDARD_ERROR, exit=True)
    try:
        yield
    finally:
        timer.cancel()
        faulthandler.cancel_dump_traceback_later()
