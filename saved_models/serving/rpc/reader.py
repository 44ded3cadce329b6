"""Reads each call's message, a few at a time, and gives up on clients that stall."""

import threading
import time
from collections.abc import Iterator

import grpc
from google.protobuf.message import DecodeError, Message

from ..servable import turns
from ..status import InvalidRequestError

# A message's size is known, and can be refused, only once it is all in memory.
_MESSAGES_AT_ONCE = 8
# A message that takes this long passes its turn on, unless too many already have.
_SLOW_SECONDS = 0.5
_SLOW_MESSAGES_AT_ONCE = 64


class Reader:
    """`patience` is how many seconds a message may take to arrive."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._turns = turns(_MESSAGES_AT_ONCE)
        self._lock = threading.Lock()
        self._started: dict[grpc.ServicerContext, float] = {}
        self._slow: set[grpc.ServicerContext] = set()

    def read[M: Message](
        self, messages: Iterator[bytes], kind: type[M], context: grpc.ServicerContext
    ) -> tuple[M, int]:
        """The call's request, and its size."""
        self._turns.get()
        with self._lock:
            self._started[context] = time.monotonic()
        try:
            message = next(messages, b"")
            return kind.FromString(message), len(message)
        except DecodeError:
            raise InvalidRequestError(f"the message is not a {kind.__name__}.") from None
        finally:
            with self._lock:
                del self._started[context]
                if context in self._slow:
                    self._slow.remove(context)
                else:
                    self._turns.put(None)

    def relieve(self) -> None:
        """Looks after the reads that take long, since gRPC's own wait has no time limit."""
        with self._lock:
            now = time.monotonic()
            for context, start in self._started.items():
                has_room = len(self._slow) < _SLOW_MESSAGES_AT_ONCE
                if now - start > _SLOW_SECONDS and has_room and context not in self._slow:
                    self._slow.add(context)
                    self._turns.put(None)
            overdue = [c for c, start in self._started.items() if now - start > self._patience]
        for context in overdue:
            context.cancel()
