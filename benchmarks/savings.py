"""The bytes that stopping early saves, the accuracy of `estimate`, and the memory of --reuse."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.links import slow_server, url
from benchmarks.measure import IMG2SHARDS, measure
from benchmarks.networks import LARGE, write_large_photo
from benchmarks.scale import download, tiny_urls, write_list
from benchmarks.site import DOMAIN, Site
from benchmarks.workloads import WORKLOADS, urls


def _moved_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_recv


def stopping_early(site: Site) -> None:
    print("\n## 300 originals of 3 MB that --max_image_area rejects\n")
    write_large_photo(site)
    with slow_server(site, None):
        for rate in (500_000, 5_000_000, 0):
            lines = [url(f"h{row % 40}.{DOMAIN}", LARGE, rate=rate, row=row) for row in range(300)]
            shutil.rmtree(out := site.scratch / "out", ignore_errors=True)
            before = _moved_bytes()
            measure(site, (IMG2SHARDS, write_list(site, lines), "--output_folder", out, "--max_image_area", 1e6), (3,))
            share = (_moved_bytes() - before) / (len(lines) * len(site.body(LARGE)))
            speed = f"{rate / 1e6:g} MB/s a connection" if rate else "loopback's speed"
            print(f"At {speed}, {share:.1%} of their bytes crossed the link.", flush=True)


def _printed_object(site: Site) -> dict[str, float]:
    lines = (site.scratch / "command.log").read_text().splitlines()
    return json.loads(next(line for line in lines if line.startswith("{")))


def estimates(site: Site) -> None:
    print("\n## The estimate against the whole download\n")
    print("| Workload | Order | Images | Disk | Time |\n|---|---|---|---|---|")
    flags = ("--retries", 0, "--min_success_rate", 0)
    for name in ("one-host", "no-resize", "https", "web"):
        lines, own = urls(site, WORKLOADS[name]), WORKLOADS[name].flags
        usage = download(site, write_list(site, lines), *flags, *own)
        out = site.scratch / "out"
        saved = sum(json.loads(path.read_text())["successes"] for path in out.glob("*_stats.json"))
        disk = sum(path.stat().st_size for path in out.glob("0*"))
        for order, ordered in (("as it is", lines), ("sorted", sorted(lines))):
            measure(site, (IMG2SHARDS, "estimate", write_list(site, ordered), "--json", *flags, *own))
            found = _printed_object(site)
            errors = (found["images"] / saved, found["disk_bytes"] / disk, found["seconds"] / usage.seconds)
            print(f"| {name} | {order} | {' | '.join(f'{error - 1:+.1%}' for error in errors)} |", flush=True)


def reusing(site: Site) -> None:
    print("\n## 20,000 rows with --reuse, from old folders of 20,000 and 200,000 samples\n")
    old, usages = site.scratch / "old", []
    for count in (20_000, 200_000):
        download(site, write_list(site, tiny_urls("127.0.0.1", count)), "--image_size", 32)
        Path.rename(site.scratch / "out", old)
        new_list = write_list(site, tiny_urls("127.0.0.1", 20_000))
        usages.append(download(site, new_list, "--image_size", 32, "--reuse", old))
        shutil.rmtree(old)
    print(usages[1].growth_from(usages[0]), flush=True)


CHECKS: dict[str, Callable[[Site], None]] = {"stop-early": stopping_early, "estimate": estimates, "reuse": reusing}
