"""Messages between the learner's process and an actor's, where neither waits for a peer that is gone."""

import socket
import struct
from collections.abc import Callable

_LENGTH = struct.Struct("<Q")
_CHECK_SECONDS = 0.25


class Channel:
    """Messages between the learner and an actor process, over a socket.

    `may_wait` is asked whenever the peer has been silent for a moment. A closed socket is not enough of a
    sign: a child that the environment forked can hold it open.
    """

    def __init__(self, connection: socket.socket, may_wait: Callable[[], bool]) -> None:
        connection.settimeout(_CHECK_SECONDS)
        self._connection, self._may_wait = connection, may_wait

    def send(self, message: bytes) -> None:
        """Raises ConnectionError if the peer is gone or `may_wait` says no. So does `receive`."""
        self._transfer(self._connection.send, memoryview(_LENGTH.pack(len(message)) + message))

    def receive(self) -> bytes:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return self._read(length)

    def close(self) -> None:
        self._connection.close()

    def _read(self, length: int) -> bytes:
        data = bytearray(length)
        self._transfer(self._connection.recv_into, memoryview(data))
        return bytes(data)

    def _transfer(self, move: Callable[[memoryview], int], left: memoryview) -> None:
        while len(left):
            try:
                moved = move(left)
            except TimeoutError:
                if self._may_wait():
                    continue
                moved = 0
            if not moved:
                raise ConnectionError("the other process is gone")
            left = left[moved:]
