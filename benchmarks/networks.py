"""Slow connections, thin links and hosts that half work, with no tuning flag for img2shards."""

import argparse
import io
import json
import random
import shutil
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from PIL import Image

from benchmarks.links import FAR_HOSTS, CannotShapeError, Link, last_image_at, slow_server, url
from benchmarks.measure import IMG2DATASET, IMG2SHARDS, Usage, measure
from benchmarks.site import DOMAIN, Site

LARGE = "large.jpg"

UrlOfRow = Callable[[int, str], str]
"""From the row's number and its photo."""


@dataclass(frozen=True)
class Case:
    title: str
    rows: int
    url: UrlOfRow
    thread_counts: tuple[int, ...]
    """Those of img2dataset's to try."""
    flags: tuple[str, ...] = ()
    processes: int = 2
    link: Link | None = None
    control: UrlOfRow | None = None
    """The same list without its trouble."""


CASES = {
    "large-files": Case(
        "3 MB files at 500 kB/s from 40 hosts, not re-encoded",
        600,
        lambda row, _: url(f"h{row % 40}.{DOMAIN}", LARGE, rate=500_000, row=row),
        (64, 256),
        ("--resize_mode", "no", "--skip_reencode", "True"),
    ),
    "slow-bodies": Case(
        "Replies after 300 ms; 2% are 3 MB at 150 kB/s",
        6000,
        lambda row, photo: (
            url("127.0.0.1", photo, seconds=0.3, row=row)
            if row % 50
            else url("127.0.0.1", LARGE, seconds=0.3, rate=150_000, row=row)
        ),
        (64, 256),
    ),
    "old-list": Case(
        "A host for each URL, replies after 0.8 s, a tenth silent",
        10_000,
        lambda row, photo: url(f"h{row}.{DOMAIN}", photo, seconds=0.8 if row % 10 else 600),
        (256, 512),
        control=lambda row, photo: url(f"h{row}.{DOMAIN}", photo),
    ),
    "thin-link": Case(
        "One 16 Mbit/s link, 8 processes",
        1200,
        lambda row, photo: url(FAR_HOSTS[row % 40], photo, row=row),
        (2, 16),
        processes=8,
        link=Link(16),
    ),
    "flaky-host": Case(
        "One host at 200 ms; 5% of replies are 503, and 500 in the control",
        5000,
        lambda row, photo: url("127.0.0.1", photo, seconds=0.2, fails=503, row=row),
        (32, 128),
        control=lambda row, photo: url("127.0.0.1", photo, seconds=0.2, fails=500, row=row),
    ),
    "lossy-link": Case(
        "100 Mbit/s with a round trip of 150 ms and 1% loss",
        2000,
        lambda row, photo: url(FAR_HOSTS[row % 40], photo, row=row),
        (64, 256),
        link=Link(100, round_trip_ms=150, loss_percent=1),
    ),
}


@dataclass(frozen=True)
class Run:
    usage: Usage
    outcomes: Counter[str]
    serving_seconds: float
    """From the start until the last image was sent, which leaves out the last timeouts."""

    @property
    def rate(self) -> float:
        return self.outcomes["success"] / self.usage.seconds


def write_large_photo(site: Site) -> None:
    """Of about 3 MB: an enlarged photo with a camera's grain."""
    photo = Image.open(io.BytesIO(site.body(site.images[0]))).convert("RGB").resize((3000, 2000))
    grain = Image.frombytes("L", photo.size, random.Random(0).randbytes(3000 * 2000)).convert("RGB")
    for percent in range(1, 100):
        Image.blend(photo, grain, percent / 100).save(site.scratch / "www" / LARGE, quality=92)
        if len(site.body(LARGE)) > 2_900_000:
            return


def _photos(site: Site, case: Case) -> list[str]:
    return [site.images[row % len(site.images)] for row in range(case.rows)]


def _run(site: Site, case: Case, url_of: UrlOfRow, tool: Sequence[object]) -> Run:
    url_list, out = site.scratch / "urls.txt", site.scratch / "out"
    url_list.write_text("".join(f"{url_of(*row)}\n" for row in enumerate(_photos(site, case))))
    shutil.rmtree(out, ignore_errors=True)
    # img2dataset gives a shard to one process, so each process needs one.
    flags = ("--processes_count", case.processes, "--number_sample_per_shard", min(1000, case.rows // case.processes))
    usage = measure(
        site,
        (*tool, "--url_list", url_list, "--output_folder", out, "--output_format", "webdataset", *flags, *case.flags),
    )
    began, outcomes = time.time() - usage.seconds, Counter[str]()
    for path in out.glob("*_stats.json"):
        outcomes.update(json.loads(path.read_text())["status_dict"])
    return Run(usage, outcomes, last_image_at(site) - began)


def _median(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.rate)[(len(runs) - 1) // 2]


def _measure(site: Site, case: Case, arguments: argparse.Namespace) -> dict[str, Run]:
    """Each one's median run."""
    turns: dict[str, tuple[UrlOfRow, Sequence[object]]] = {"img2shards": (case.url, [IMG2SHARDS])}
    if case.control:
        turns["control"] = case.control, [IMG2SHARDS]
    runs: dict[str, list[Run]] = {name: [] for name in turns}
    if not arguments.alone:
        counts = arguments.threads or case.thread_counts
        trials = {count: _run(site, case, case.url, [IMG2DATASET, "--thread_count", count]) for count in counts}
        print("img2dataset by thread count:", ", ".join(f"{n}: {run.rate:.1f} images/s" for n, run in trials.items()))
        best = max(trials, key=lambda count: trials[count].rate)
        turns["img2dataset"], runs["img2dataset"] = (case.url, [IMG2DATASET, "--thread_count", best]), [trials[best]]
    for repeat in range(arguments.repeats):
        for name, turn in turns.items():
            if len(runs[name]) <= repeat:
                runs[name].append(_run(site, case, *turn))
    return {name: _median(each) for name, each in runs.items()}


def compare(site: Site, case: Case, arguments: argparse.Namespace) -> None:
    print(f"\n## {case.title}: {case.rows:,} URLs\n", flush=True)
    write_large_photo(site)
    try:
        with slow_server(site, case.link):
            runs = _measure(site, case, arguments)
    except CannotShapeError as error:
        print(f"Skipped: {error}")
        return
    print(
        "\n| Run | Saved | Seconds | To the last image | Images/s | Peak MB | Failures |\n|---|---|---|---|---|---|---|"
    )
    for name, run in runs.items():
        failures = {reason: count for reason, count in run.outcomes.most_common(3) if reason != "success"}
        figures = f"{run.usage.seconds:.1f} | {run.serving_seconds:.1f} | {run.rate:.1f} | {run.usage.peak:.0f}"
        print(f"| {name} | {run.outcomes['success']} | {figures} | {failures or ''} |")
    ours = runs.pop("img2shards")
    for name, run in runs.items():
        serving = ours.outcomes["success"] / ours.serving_seconds / (run.outcomes["success"] / run.serving_seconds)
        print(f"Against {name}: {ours.rate / run.rate:.2f}x the images/s, and {serving:.2f}x up to the last image")
    if case.link:
        mean_size = sum(len(site.body(photo)) for photo in _photos(site, case)) / case.rows
        print(f"Saved images took {ours.rate * mean_size * 8 / (case.link.megabits * 1e6):.0%} of the link", flush=True)
