"""How a decode server asks a prefill server for a prompt: lines of JSON over TCP. The arrays take another path.

    Ask(collect)  ->  the prefill server compares the facts, and copies the prompt's cache to its host
    Answer        <-  where JAX's transfer server has it, or a refusal
    Receipt       ->  once all of it has arrived

An ask to renew or to decline gets no answer. Either side learns of the other's death when the connection closes.
"""

import select
import socket
import time
from contextlib import suppress
from typing import Annotated, Literal

import msgspec

VERSION = 1
MOST_LINE_BYTES = 1 << 20


class Message(msgspec.Struct, kw_only=True):
    version: int = VERSION


class Ask(Message):
    action: Literal["collect", "renew", "decline"]
    tickets: Annotated[list[str], msgspec.Meta(min_length=1)]
    facts: dict[str, str] = msgspec.field(default_factory=dict)
    first_page: Annotated[int, msgspec.Meta(ge=0)] = 0  # the decode server has those before it


class Answer(Message):
    refusal: str = ""
    port: Annotated[int, msgspec.Meta(ge=0, lt=2**16)] = 0
    transfer_id: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)] = 0


class Receipt(Message):
    pass


class Channel:
    """One conversation. A fault of the peer or of the network raises OSError."""

    def __init__(self, connection: socket.socket, *, deadline: float) -> None:
        self.connection = connection
        self._deadline = deadline

    def send(self, message: Message) -> None:
        self.connection.settimeout(self.seconds_left())
        self.connection.sendall(msgspec.json.encode(message) + b"\n")

    def send_last(self, message: Message) -> None:
        """Nothing depends on its arrival."""
        with suppress(OSError):
            self.send(message)

    def receive[T: Message](self, kind: type[T]) -> T:
        line = b""
        while not line.endswith(b"\n") and len(line) < MOST_LINE_BYTES:
            self.connection.settimeout(self.seconds_left())
            if not (part := self.connection.recv(MOST_LINE_BYTES - len(line))):
                raise ConnectionError("the other server closed the connection")
            line += part
        try:
            if (version := msgspec.json.decode(line, type=Message).version) != VERSION:
                raise ConnectionError(f"the servers speak versions {version} and {VERSION}; run one release on both")
            return msgspec.json.decode(line, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ConnectionError(f"the other end does not speak vllm-ironwood's side channel ({error})") from None

    def watch(self, seconds: float) -> None:
        """Wait while the peer has nothing to say."""
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        if poll.poll(1000 * min(seconds, self.seconds_left())):
            raise ConnectionError("the other server closed the connection")

    def seconds_left(self) -> float:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        return seconds
