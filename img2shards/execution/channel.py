"""The connection between a supervisor and one worker."""

import io
import pickle
import socket
import threading
from contextlib import suppress
from typing import Any

_PIECE_BYTES = 1 << 20


class Channel:
    """Pickles straight onto a socket. multiprocessing's Connection would first copy a shard's rows, on both sides."""

    def __init__(self, end: socket.socket) -> None:
        with end:  # The files keep it open.
            self._reader, self._writer = end.makefile("rb"), end.makefile("wb")
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        with self._sending:
            pickle.dump(message, self._writer, pickle.HIGHEST_PROTOCOL)
            self._writer.flush()

    def send_pickled(self, file: io.BufferedIOBase) -> None:
        """It never reads past the last byte, since the file may be closed as soon as that has arrived."""
        with self._sending:
            size = file.seek(0, io.SEEK_END)
            file.seek(0)
            for _ in range(0, size, _PIECE_BYTES):
                self._writer.write(file.read(_PIECE_BYTES))
            self._writer.flush()

    def receive(self) -> Any:
        """Raises EOFError once the other end has gone, in the middle of a message too."""
        try:
            return pickle.load(self._reader)
        except (pickle.UnpicklingError, OSError) as error:
            raise EOFError from error

    def close(self) -> None:
        self._reader.close()
        with suppress(OSError):  # What is left unsent has no reader.
            self._writer.close()
