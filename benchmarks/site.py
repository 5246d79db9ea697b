"""A mix of images, served by nginx under any name that dnsmasq resolves."""

import os
import random
import shutil
import socket
import ssl
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import trustme
from PIL import Image

from benchmarks.web_mix import write_web_mix

DOMAIN = "bench.test"
TINY = "tiny.jpg"

_NGINX = """
load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
daemon off;
master_process off;
pid nginx.pid;
worker_rlimit_nofile 16384;
events { worker_connections 8192; }
http {
    access_log off;
    sendfile on;
    keepalive_requests 1000;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    types { image/jpeg jpg; image/png png; image/webp webp; }
    server {
        listen 127.0.0.1:80 backlog=4096;
        listen 127.0.0.1:443 ssl backlog=4096;
        ssl_protocols TLSv1.2 TLSv1.3;
        ssl_certificate server.pem;
        ssl_certificate_key server.pem;
        root www;
        location /slow/ { echo_sleep $arg_seconds; echo_exec /$arg_file; }
    }
}
"""


@dataclass(frozen=True)
class Site:
    scratch: Path
    images: list[str]

    def body(self, name: str) -> bytes:
        return (self.scratch / "www" / name).read_bytes()

    def environment(self) -> dict[str, str]:
        kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        kept.pop("PYTHONDONTWRITEBYTECODE", None)
        quiet = {"NO_ALBUMENTATIONS_UPDATE": "1", "WANDB_MODE": "disabled", "DO_NOT_TRACK": "1"}
        return kept | quiet | {"SSL_CERT_FILE": str(self.scratch / "trusted.pem"), "DAFT_PROGRESS_BAR": "0"}


def _write_photos(photos: Path, www: Path) -> list[str]:
    """Of every 20 photos: 14 as they are, 4 scaled to 1200 px, 1 to 2400 px, and 1 as PNG."""
    paths = sorted(photos.glob("*.jp*g"))
    random.Random(0).shuffle(paths)
    names = []
    for number, path in enumerate(paths[: len(paths) // 20 * 20 or None]):
        kind = number % 20
        names.append(f"{number}.{'png' if kind == 19 else 'jpg'}")
        if kind < 14:
            shutil.copyfile(path, www / names[-1])
            continue
        image = Image.open(path).convert("RGB")
        if kind < 19:
            factor = (1200 if kind < 18 else 2400) / max(image.size)
            image = image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.LANCZOS)
        image.save(www / names[-1], quality=85)
    return names


MIXES = {"photos": _write_photos, "web": write_web_mix}


def build_site(photos: Path, scratch: Path, mix: str = "photos") -> Site:
    (scratch / "www").mkdir()
    Image.open(min(photos.glob("*.jp*g"))).convert("RGB").resize((32, 32)).save(scratch / "www" / TINY)
    authority = trustme.CA()
    authority.issue_cert(f"*.{DOMAIN}").private_key_and_cert_chain_pem.write_to_path(str(scratch / "server.pem"))
    system = ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"
    (scratch / "trusted.pem").write_bytes(Path(system).read_bytes() + authority.cert_pem.bytes())
    (scratch / "nginx.conf").write_text(_NGINX)
    (scratch / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    return Site(scratch, MIXES[mix](photos, scratch / "www"))


def _wait_for_servers() -> None:
    for _ in range(100):
        try:
            socket.create_connection((f"ready.{DOMAIN}", 443), 1).close()
        except OSError:
            time.sleep(0.1)
        else:
            return
    raise SystemExit("nginx or dnsmasq did not start. On Debian: apt-get install nginx-light dnsmasq-base iproute2")


@contextmanager
def serving(site: Site) -> Iterator[None]:
    """Call this only inside a network and a mount namespace of the benchmark's own."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    subprocess.run(["mount", "--bind", site.scratch / "resolv.conf", "/etc/resolv.conf"], check=True)
    nginx = ["nginx", "-p", str(site.scratch), "-c", "nginx.conf", "-e", "nginx.log"]
    dnsmasq = ["dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts", "--bind-interfaces"]
    dnsmasq += ["--listen-address=127.0.0.1", f"--address=/{DOMAIN}/127.0.0.1", f"--local=/{DOMAIN}/", "--local=/test/"]
    with ExitStack() as stack:
        for command in (nginx, dnsmasq):
            server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(server.kill)
        _wait_for_servers()
        yield
