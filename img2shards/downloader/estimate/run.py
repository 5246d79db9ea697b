"""Download a sample as the whole list would be, into a temporary folder, and scale up what it took.

A run's time has a part that it pays once (the start, finding the right load, the last slow replies) and a part for
each row. One small run cannot tell them apart. So the sample is fetched in rounds of growing size, each a run of its
own, and a row costs the extra time of the last round divided by its extra rows.
"""

import math
import os
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from img2shards.downloader.estimate.result import Estimate, HostEstimate
from img2shards.downloader.estimate.sample import RowPool
from img2shards.downloader.fetching import check_files_named_by, fetch_shards, run_options
from img2shards.downloader.open_list import open_url_list
from img2shards.downloader.summary import Progress
from img2shards.downloader.tally import DownloadObserver, Tally
from img2shards.errors import OptionError
from img2shards.execution.engine import Engine, open_engine
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job, Segment, encode_schema
from img2shards.folder.job.sharding import ShardRows
from img2shards.folder.names import PRIVATE
from img2shards.folder.shard.task import ShardTask
from img2shards.formats.parquet import read_metadata
from img2shards.formats.protocol import get_format
from img2shards.lists import UrlList
from img2shards.machine import usable_cores
from img2shards.options.commands import EstimateOptions
from img2shards.options.settings import Settings
from img2shards.storage.disk import storage_errors
from img2shards.storage.remote import local_path

_CHUNK_ROWS = 50_000
_NOTICE_SECONDS = 10.0
_POOL_ROWS_PER_CORE, _POOL_ROWS = 5_000, (10_000, 200_000)
_USUAL_SAMPLE = 1000
_ROUND_SECONDS = 15.0
"""Rounds grow until one takes so long, unless --sample_size is given."""
_LARGEST_SHARE = 0.05
_SHARD_ROWS = 500
"""Small, so that most shards are sealed while the round goes on, as in a long run."""
_MARKS = (0.9, 0.99, 1.0)
"""Rounds are timed up to these shares of their images. The first is the steadiest, and the last is a matter of chance,
but only the later ones see a slow host that has few of the rows."""
_DRIFT, _CLOCK_SECONDS = 0.15, 1.0
"""What the interval allows for: a pace that changes over a long run, and the error in timing a round."""
_MOST_HOSTS = 5
_BLOCK = 4096
_Z_95 = 1.96


class Round(NamedTuple):
    rows: int
    marks: list[float]
    """The seconds up to each of `_MARKS`."""
    seconds: float


@dataclass
class _Recorder:
    """Passes a round's progress on, and keeps it."""

    observer: DownloadObserver
    history: list[Progress] = field(default_factory=list)

    def notice(self, text: str) -> None:
        self.observer.notice(text)

    def count(self, stage: str, done: int, total: int) -> None:
        self.observer.count(stage, done, total)

    def progress(self, progress: Progress) -> None:
        self.history.append(progress)
        self.observer.progress(progress)


def timed(history: list[tuple[float, int, int]]) -> Round:
    """From seconds, rows and images. Dead links do not count, unless all are dead: they are the last to time out."""
    (start, *before), (end, *after) = history[0], history[-1]
    kind = int(after[1] > before[1])
    goals = [before[kind] + share * (after[kind] - before[kind]) for share in _MARKS]
    # From the first outcome, since the time that processes take to start varies.
    first = max(at for at, rows, _ in history if rows == before[0])
    marks = [next(at for at, *counts in history if counts[kind] >= goal) - first for goal in goals]
    return Round(after[0] - before[0], marks, end - start)


def seconds_per_row(rounds: list[Round]) -> tuple[float, float, float]:
    """The best guess, the least and the most."""
    earlier, last = [Round(0, [0.0] * len(_MARKS), 0), *rounds][-2:]
    rows = last.rows - earlier.rows
    paces = [(now - then) / share / rows for share, then, now in zip(_MARKS, earlier.marks, last.marks, strict=True)]
    error = _CLOCK_SECONDS / rows
    return statistics.median(paces), (1 - _DRIFT) * min(paces) - error, (1 + _DRIFT) * max(*paces, 0) + error


def success_interval(saved: int, sampled: int, rows: int) -> tuple[float, float]:
    """Wilson's score interval, which narrows to nothing as the sample nears the whole list."""
    rate, spread = saved / sampled, _Z_95**2 / sampled * (rows - sampled) / max(rows - 1, 1)
    centre, half = rate + spread / 2, math.sqrt(spread * (rate * (1 - rate) + spread / 4))
    return max(0.0, (centre - half) / (1 + spread)), min(1.0, (centre + half) / (1 + spread))


def _chunks(url_list: UrlList, observer: DownloadObserver) -> Iterator[pa.Table]:
    read, limit, noticed = 0, url_list.options.limit, time.monotonic()
    for position in range(len(url_list.files)):
        for chunk in url_list.chunks(position, min(_CHUNK_ROWS, limit or _CHUNK_ROWS)):
            yield chunk.slice(0, limit and limit - read)
            read += chunk.num_rows
            if limit and read >= limit:
                return
            if time.monotonic() - noticed > _NOTICE_SECONDS:
                noticed, about = time.monotonic(), url_list.estimated_rows
                observer.notice(f"Sampling: {read:,} rows read" + (f" of about {about:,}." if about else "."))


def _round_sizes(pool: RowPool, wanted: int | None, rounds: list[Round]) -> Iterator[int]:
    """Each is larger than the one before. The caller adds to `rounds` as it goes."""
    least = min(wanted or _USUAL_SAMPLE, len(pool.left))
    yield from filter(None, (least // 5, least - least // 5))
    while not wanted and (last := rounds[-1]).marks[1] < _ROUND_SECONDS:
        growth = 2 * _ROUND_SECONDS / max(last.marks[1], _ROUND_SECONDS / 6)
        size = min(round(last.rows * growth), len(pool.left), int(_LARGEST_SHARE * pool.list_rows))
        if size < 2 * last.rows:
            return
        yield size


def _fetch_rounds(
    engine: Engine, recorder: _Recorder, job: Job, settings: Settings, pool: RowPool, wanted: int | None
) -> tuple[Tally, list[Round]]:
    tally, rounds = Tally(recorder, engine), list[Round]()
    for count in _round_sizes(pool, wanted, rounds):
        rows, first = pool.draw(count), tally.shards
        workers = engine.options.processes_count or usable_cores()
        size = min(job.setting("number_sample_per_shard"), _SHARD_ROWS, math.ceil(count / workers))
        parts = (ShardRows(first + start // size, rows.slice(start, size), None) for start in range(0, count, size))
        tally.total_rows, recorder.history = tally.rows + count, [tally.progress()]
        tasks = map(ShardTask.from_list, parts)
        fetch_shards(engine, job, settings, tasks, tally, None, lambda: None, first_rows=pool.first)
        rounds.append(timed([(each.seconds, each.rows, each.saved) for each in recorder.history]))
    return tally, rounds


def _hosts(folder: Folder, job: Job, shards: int, pool: RowPool) -> list[HostEstimate]:
    saved = None
    if job.format.suffix is not None:
        tables = (read_metadata(folder.storage, job.naming.stem(shard), ["status"]) for shard in range(shards))
        statuses = [status for table in tables for status in table["status"].to_pylist()]
        saved = Counter(host for host, status in zip(pool.drawn_hosts, statuses, strict=True) if status == "success")
    return [
        HostEstimate(host, share, pool.drawn_hosts.count(host), None if saved is None else saved[host])
        for host, share in list(pool.host_shares().items())[:_MOST_HOSTS]
    ]


def _disk_bytes(root: Path) -> int:
    """In whole blocks, which adds much to the small files of the files format."""
    files = (path for path in root.rglob("*") if path.is_file() and PRIVATE not in path.relative_to(root).parts)
    return sum(math.ceil(path.stat().st_size / _BLOCK) * _BLOCK for path in files)


def _least_per_row(settings: Settings, end: Progress) -> float:
    """The seconds that the CPU and the caps among the options ask for."""
    cores, fetch = min(run_options(settings).processes_count or usable_cores(), usable_cores()), settings.fetch
    return max(
        end.cpu_seconds / end.rows / cores,
        end.fetched_rows / end.rows / (fetch.max_requests_per_second or math.inf),
        end.fetched_bytes / end.rows / (fetch.max_bandwidth or math.inf),
    )


def run_estimate(settings: Settings, options: EstimateOptions, observer: DownloadObserver) -> Estimate:
    if settings.download.dry_run:
        raise OptionError("estimate fetches a sample, which --dry_run forbids. Leave it out, or run download with it.")
    get_format(settings.output.output_format).require()
    check_files_named_by(settings)
    with storage_errors(tempfile.gettempdir()), tempfile.TemporaryDirectory(prefix="img2shards-estimate-") as scratch:
        folder, output = Folder(scratch, replace(settings.storage, work_dir=None)), settings.output.output_folder
        # Shards that lie beside the list are no part of it. A remote output folder is left alone.
        with closing(open_url_list(settings, Folder(output) if local_path(output) else folder)) as url_list:
            for text in (url_list.description, *url_list.notices):
                observer.notice(text)
            held = min(max(_POOL_ROWS[0], _POOL_ROWS_PER_CORE * usable_cores()), _POOL_ROWS[1])
            pool = RowPool(_chunks(url_list, observer), max(held, 2 * (options.sample_size or 0)), options.seed)
        job = Job(settings.shaping(), [Segment(0, [], {})], encode_schema(pool.rows.schema), url_list.boxes_column)
        job.base_directory = os.getcwd() if settings.fetch.allow_local_files else None
        run = replace(run_options(settings), rank=0, world_size=1, distributor="multiprocessing")
        with open_engine(folder, "estimate", run, observer) as engine:
            tally, rounds = _fetch_rounds(engine, _Recorder(observer), job, settings, pool, options.sample_size)
        hosts, disk_bytes = _hosts(folder, job, tally.shards, pool), _disk_bytes(Path(scratch))
    least, last = _least_per_row(settings, tally.progress()), rounds[-1]
    least_seconds, seconds, low, high = (
        last.seconds + max(least, pace) * (pool.list_rows - last.rows) for pace in (0, *seconds_per_row(rounds))
    )
    summary = tally.summary(output, complete=True, min_success_rate=settings.download.min_success_rate)
    scale = pool.list_rows / summary.rows
    return Estimate(
        rows=pool.list_rows,
        sampled=summary.rows,
        success_rate=summary.success_rate,
        success_interval=success_interval(summary.saved, summary.rows, pool.list_rows),
        images=round(summary.saved * scale),
        reasons={reason: round(count * scale) for reason, count in summary.reasons.items()},
        download_bytes=round(tally.progress().fetched_bytes * scale),
        disk_bytes=round(disk_bytes * scale),
        seconds=seconds,
        seconds_interval=(min(low, (1 - _DRIFT) * seconds), max(high, (1 + _DRIFT) * seconds)),
        least_seconds=least_seconds,
        limited_by=summary.limited_by,
        hosts=hosts,
        exit_code=summary.exit_code,
    )
