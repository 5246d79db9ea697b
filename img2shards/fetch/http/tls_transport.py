"""TLS over a plain transport, in little memory.

A connection that has carried an image keeps a quarter of the memory that it does with uvloop's or asyncio's own TLS
(`python -m benchmarks.tls`), and a worker holds thousands of them.
"""

import asyncio
import ssl
import sys

_RECORD = 16_384
_FEED = 2 * _RECORD
"""OpenSSL's input buffer never shrinks, so it is given only this much at a time."""


class TlsTransport(asyncio.Transport, asyncio.Protocol):
    """A protocol to the plain transport below, and a transport to the protocol above."""

    def __init__(
        self,
        below: asyncio.Transport,
        above: asyncio.Protocol,
        context: ssl.SSLContext,
        name: str,
        session: ssl.SSLSession | None = None,
    ) -> None:
        super().__init__({"peername": below.get_extra_info("peername")})
        self._below, self._above = below, above
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=name, session=session)
        self._handshake: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._established = self._ended = False
        self._error: ssl.SSLError | None = None

    async def handshake(self) -> None:
        self._below.set_protocol(self)
        self.data_received(b"")
        await self._handshake

    def certificates(self, *, verified: bool) -> tuple[bytes, ...]:
        """The chain as the server sent it, also after a failed handshake, or else as verified up to its root."""
        # These calls are public from Python 3.13. The earlier versions will not change any more.
        if sys.version_info >= (3, 13):
            return tuple(self.tls.get_verified_chain() if verified else self.tls.get_unverified_chain())
        inner = self.tls._sslobj  # type: ignore[attr-defined]
        chain = inner.get_verified_chain() if verified else inner.get_unverified_chain()
        return tuple(ssl.PEM_cert_to_DER_cert(certificate.public_bytes()) for certificate in chain or ())

    def data_received(self, data: bytes) -> None:
        pieces: list[bytes] = []
        view = memoryview(data)
        for start in range(0, len(data) or 1, _FEED):
            self._incoming.write(view[start : start + _FEED])
            try:
                if not self._established:
                    self.tls.do_handshake()
                    self._established = True
                while self._incoming.pending and not self._ended:
                    pieces.append(piece := self.tls.read(_RECORD))
                    self._ended = not piece
            except ssl.SSLWantReadError:
                continue
            except ssl.SSLError as error:
                self._error, self._ended = self._error or error, True
        if self._established and not self._handshake.done():
            # The handshake's last message leaves with the request, in one packet.
            self._handshake.set_result(None)
        elif self._outgoing.pending and not self._ended:
            self._below.write(self._outgoing.read())
        if plain := b"".join(pieces):
            self._above.data_received(plain)
        # aiohttp would lose what it has put aside during a pause.
        if self._ended and self._below.is_reading():
            self._below.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        error, self._error = self._error, None
        if not self._handshake.done():
            self._handshake.set_exception(error or ConnectionResetError())
        self._above.connection_lost(error or exc)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        try:
            self.tls.write(data)
        except ssl.SSLError:
            self._below.abort()
        else:
            self._below.write(self._outgoing.read())

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._above

    def is_closing(self) -> bool:
        return self._below.is_closing()

    def pause_reading(self) -> None:
        self._below.pause_reading()

    def resume_reading(self) -> None:
        self._below.resume_reading()
        if self._ended:
            asyncio.get_running_loop().call_soon(self.data_received, b"")

    def abort(self) -> None:
        self._below.abort()

    # A polite TLS goodbye costs CPU, and can keep the descriptor for 30 s.
    close = abort
