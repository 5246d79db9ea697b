"""How time and memory grow with rows, hosts and shards."""

import os
import shutil
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.measure import IMG2SHARDS, Usage, measure
from benchmarks.site import DOMAIN, TINY, Site
from benchmarks.workloads import WORKLOADS, urls

_HUGE = 20_000_000


def write_list(site: Site, lines: Iterable[str]) -> Path:
    path = site.scratch / "scale.txt"
    with path.open("w") as file:
        file.writelines(f"{line}\n" for line in lines)
    return path


def tiny_urls(host: str, count: int) -> Iterator[str]:
    """Each differs, since rows with the same URL share a request."""
    return (f"http://{host.format(row=row)}/{TINY}?row={row}" for row in range(count))


def _command(site: Site, url_list: Path, *flags: object, fresh: bool = True) -> list[object]:
    if fresh:
        shutil.rmtree(site.scratch / "out", ignore_errors=True)
    return [IMG2SHARDS, url_list, "--output_folder", site.scratch / "out", "--processes_count", 2, *flags]


def download(site: Site, url_list: Path, *flags: object, fresh: bool = True) -> Usage:
    return measure(site, _command(site, url_list, "--min_success_rate", 1, *flags, fresh=fresh))


def rows(site: Site) -> None:
    print("\n## Ten times the rows, of a 32 px image so that the codec hides nothing\n")
    for title, host in (("one host", "127.0.0.1"), ("a host per URL", "h{row}." + DOMAIN)):
        small, large = (
            download(site, write_list(site, tiny_urls(host, count)), "--image_size", 32) for count in (20_000, 200_000)
        )
        print(f"{title}: {large.growth_from(small)}", flush=True)


def _seconds_to_first_request(site: Site, url_list: Path, listener: socket.socket) -> float:
    command = list(map(str, _command(site, url_list)))
    os.sync()
    start = time.monotonic()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=site.environment(), **quiet) as process:
        with listener.accept()[0] as connection:
            connection.recv(1)
            seconds = time.monotonic() - start
        process.terminate()
    return seconds


def huge_list(site: Site) -> None:
    print(f"\n## A list of {_HUGE:,} rows\n")
    # The first shard's rows go to a socket that notes when they arrive.
    text = write_list(site, (f"http://127.0.0.1:{81 if row < 10_000 else 80}/{TINY}?row={row}" for row in range(_HUGE)))
    table, parquet = (
        pyarrow.csv.read_csv(text, pyarrow.csv.ReadOptions(column_names=["url"])),
        text.with_suffix(".parquet"),
    )
    pq.write_table(table, parquet, row_group_size=_HUGE)
    del table
    for title, path in (("txt", text), ("parquet, one row group", parquet)):
        with socket.create_server(("127.0.0.1", 81), backlog=512) as listener:
            listener.settimeout(60)
            first = _seconds_to_first_request(site, path, listener)
        # One rank of 1,000 reads every row, and fetches the same amount from the list's middle as from its end.
        whole = download(site, path, "--image_size", 32, "--rank", 999, "--world_size", 1000)
        start = download(site, path, "--image_size", 32, "--rank", 1, "--world_size", 2, "--limit", 40_000)
        print(
            f"{title}: first request after {first:.2f} s; fetching two shards takes {start.peak:.0f} MB when they are "
            f"among the first four, and {whole.peak:.0f} MB when the whole list is read ({whole.seconds:.0f} s)",
            flush=True,
        )
        path.unlink()


def many_shards(site: Site) -> None:
    print("\n## A finished job of 5,000 shards, of 10 rows each\n")
    url_list = write_list(site, tiny_urls("127.0.0.1", 50_000))
    flags = ("--image_size", 32, "--number_sample_per_shard", 10)
    download(site, url_list, *flags)
    rerun = download(site, url_list, *flags, fresh=False)
    status = measure(site, (IMG2SHARDS, "status", site.scratch / "out"))
    helps = statistics.median(measure(site, (IMG2SHARDS, "--help")).seconds for _ in range(5))
    print(f"rerun {rerun.seconds:.2f} s, status {status.seconds:.2f} s, --help {helps:.2f} s", flush=True)


def one_shard(site: Site) -> None:
    usage = download(site, write_list(site, urls(site, WORKLOADS["one-host"])))
    print("\n## A list of one shard\n")
    print(f"{usage.cpu_seconds / usage.seconds:.2f} cores busy, {6000 / usage.seconds:.0f} images/s", flush=True)


CHECKS: dict[str, Callable[[Site], None]] = {
    "rows": rows,
    "huge-list": huge_list,
    "many-shards": many_shards,
    "one-shard": one_shard,
}
