"""Compare our TLS transport with the event loops' own, X25519 with the system's first curve, and resumed sessions.

Run it as `python -m benchmarks.tls`. Each case is a fresh process that holds connections which have carried a body.
"""

import asyncio
import contextlib
import resource
import ssl
import subprocess
import sys
import time

import uvloop

from img2shards.fetch.http.tls import make_context
from img2shards.fetch.http.tls_transport import TlsTransport

CONNECTIONS, BODY_BYTES = 400, 150_000
CASES = [
    ("uvloop", "ours", "X25519"),
    ("uvloop", "loop's", "X25519"),
    ("asyncio", "ours", "X25519"),
    ("asyncio", "loop's", "X25519"),
    ("uvloop", "ours", "system's"),
]


class Receiver(asyncio.Protocol):
    def __init__(self) -> None:
        self.received, self.whole = 0, asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        if self.received > BODY_BYTES:
            self.whole.set()


def resident_kb() -> float:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() / 1000


async def hold_connections(port: int, layer: str, curve: str) -> None:
    loop, context, held = asyncio.get_running_loop(), make_context(verify=False), []
    if curve == "X25519":
        context.set_ecdh_curve(curve)
    memory, cpu = resident_kb(), time.process_time()
    for _ in range(CONNECTIONS):
        own: ssl.SSLContext | None = None if layer == "ours" else context
        transport, receiver = await loop.create_connection(Receiver, "127.0.0.1", port, ssl=own)
        if layer == "ours":
            transport = TlsTransport(transport, receiver, context, "localhost")
            await transport.handshake()
        transport.write(b"GET /a HTTP/1.1\r\n\r\n")
        await receiver.whole.wait()
        held.append(transport)
    memory, cpu = resident_kb() - memory, time.process_time() - cpu
    print(f"{memory / CONNECTIONS:4.0f} kB and {cpu / CONNECTIONS * 1000:.2f} ms of CPU a connection")


def compare_sessions() -> None:
    """The client's CPU time for a handshake in memory, against a leaf and an intermediate certificate with RSA keys."""
    import trustme

    root, server = trustme.CA(key_type=trustme.KeyType.RSA), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    middle = root.create_child_ca(key_type=trustme.KeyType.RSA)
    middle.issue_cert("a.test", key_type=trustme.KeyType.RSA).configure_cert(server)
    client, session = make_context(verify=True, x25519=True), None
    root.configure_trust(client)
    for case in ("a full handshake", "the same, keeping its session", "a resumed one"):
        seconds = 0.0
        for _ in range(200):
            down, up = ssl.MemoryBIO(), ssl.MemoryBIO()
            theirs = server.wrap_bio(up, down, server_side=True)
            seconds -= time.thread_time()
            ours = client.wrap_bio(down, up, server_hostname="a.test", session=session if "resumed" in case else None)
            for _ in range(3):
                with contextlib.suppress(ssl.SSLWantReadError):
                    ours.read()
                seconds += time.thread_time()
                with contextlib.suppress(ssl.SSLWantReadError):
                    theirs.read()
                seconds -= time.thread_time()
            session = ours.session if "keeping" in case else session
            seconds += time.thread_time()
        assert ours.session_reused == ("resumed" in case)
        print(f"{case:30} {seconds / 200 * 1000:.2f} ms of CPU")


if len(sys.argv) > 1:
    (uvloop if sys.argv[2] == "uvloop" else asyncio).run(hold_connections(int(sys.argv[1]), *sys.argv[3:]))
else:
    from tests.servers.web import WebServer

    with WebServer(tls=True) as server:
        server.add("/a", bytes(BODY_BYTES))
        for case in CASES:
            print("{:8} {:7} {:9}".format(*case), end="", flush=True)
            subprocess.run([sys.executable, "-m", "benchmarks.tls", str(server.port), *case], check=True)
    compare_sessions()
