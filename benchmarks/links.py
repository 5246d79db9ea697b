"""An nginx that answers as slowly as each URL asks, on loopback or at the far end of a thin or lossy link."""

import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.site import Site

PORT = 8080
FAR_HOSTS = [f"10.9.0.{number}" for number in range(2, 42)]


@dataclass(frozen=True)
class Link:
    megabits: int
    round_trip_ms: int = 0
    loss_percent: float = 0
    """Each way."""


_NGINX = f"""
load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
daemon off;
master_process off;
pid slow.pid;
worker_rlimit_nofile 16384;
events {{ worker_connections 16000; }}
http {{
    log_format ends '$msec $status $body_bytes_sent';
    access_log replies.log ends buffer=64k flush=200ms;
    sendfile on;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    split_clients $request_id $unlucky {{ 5% $arg_fails; * ""; }}
    server {{
        listen {PORT} backlog=8192;
        root www;
        location /slow/ {{ echo_sleep $arg_seconds; echo_exec /$arg_file rate=$arg_rate&fails=$arg_fails; }}
        location / {{
            if ($unlucky = 500) {{ return 500; }}
            if ($unlucky = 503) {{ return 503; }}
            limit_rate $arg_rate;
        }}
    }}
}}
"""


class CannotShapeError(Exception):
    """This machine lacks a program or a kernel feature that the link needs."""


def url(host: str, file: str, *, seconds: float = 0, rate: int = 0, fails: int = 0, row: int = 0) -> str:
    """`rate` is in bytes a second. `fails` is a status, which 5% of the requests get whatever the load."""
    return f"http://{host}:{PORT}/slow/?row={row}&seconds={seconds}&rate={rate}&fails={fails}&file={file}"


def last_image_at(site: Site) -> float:
    """When the server last finished sending an image, in seconds since the epoch."""
    time.sleep(0.3)
    replies = (line.split() for line in (site.scratch / "replies.log").read_text().splitlines())
    return max(float(end) for end, status, size in replies if status == "200" and int(size))


def _make_cable(link: Link, stack: ExitStack, scratch: Path) -> None:
    """Join the interfaces `near` and `far`. Not every kernel has netem, so vde delays and drops the packets."""
    if not link.round_trip_ms:
        _run("ip link add near type veth peer name far")
        return
    for name in ("near", "far"):
        _start(stack, "vde_switch", "--tap", name, "--sock", scratch / name)
        _wait_until(lambda name=name: (scratch / name / "ctl").exists() and socket.if_nametoindex(name))
    ends = f"{scratch / 'near'}:{scratch / 'far'}"
    _start(stack, "wirefilter", "-v", ends, "-d", link.round_trip_ms / 2, "-l", link.loss_percent)


@contextmanager
def slow_server(site: Site, link: Link | None) -> Iterator[None]:
    """With a link, it is at each of FAR_HOSTS, in a network namespace of its own."""
    (site.scratch / "slow.conf").write_text(_NGINX)
    nginx = ("nginx", "-p", site.scratch, "-c", "slow.conf", "-e", "slow.log")
    with ExitStack() as stack:
        (site.scratch / "slow.pid").unlink(missing_ok=True)
        pid = _start(stack, *(("unshare", "--net") if link else ()), *nginx)
        _wait_until((site.scratch / "slow.pid").exists)
        if link:
            _make_cable(link, stack, site.scratch)
            stack.callback(subprocess.run, ["ip", "link", "delete", "near"], check=False)
            _run(f"ip link set far netns {pid}", "ip address add 10.9.0.1/24 dev near", "ip link set near up")
            far_side = [f"ip address add {host}/24 dev far" for host in FAR_HOSTS]
            far_side += [
                "ip link set far gso_max_segs 1 up",
                f"tc qdisc add dev far root tbf rate {link.megabits}mbit burst 32k latency 100ms",
            ]
            _run(*(f"nsenter --target {pid} --net {command}" for command in far_side))
        _wait_until(lambda: not socket.create_connection((FAR_HOSTS[0] if link else "127.0.0.1", PORT), 2).close())
        yield


def _run(*commands: str) -> None:
    for command in commands:
        if (result := subprocess.run(command.split(), capture_output=True, text=True, check=False)).returncode:
            raise CannotShapeError(f"`{command}` says: {result.stderr.strip()}")


def _start(stack: ExitStack, *command: object) -> int:
    try:
        process = subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    except FileNotFoundError:
        raise CannotShapeError(f"{command[0]} is missing. On Debian: apt-get install vde2 nginx-light") from None
    stack.enter_context(process)
    stack.callback(process.terminate)
    return process.pid


def _wait_until(ready: Callable[[], object]) -> None:
    for _ in range(50):
        try:
            if ready():
                return
        except OSError:
            pass
        time.sleep(0.1)
    raise CannotShapeError("the link or its server did not come up")
