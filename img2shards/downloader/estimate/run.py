"""Download a sample as the whole list would be, into a temporary folder, and scale up what it took."""

import math
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from img2shards.downloader.estimate.result import Estimate, HostEstimate
from img2shards.downloader.estimate.sample import ListSample, draw_sample
from img2shards.downloader.fetching import check_files_named_by, fetch_shards, run_options
from img2shards.downloader.open_list import open_url_list
from img2shards.downloader.summary import Progress
from img2shards.downloader.tally import DownloadObserver, Tally
from img2shards.errors import ListError, OptionError
from img2shards.execution.engine import open_engine
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job, Segment, encode_schema
from img2shards.folder.job.sharding import ShardRows
from img2shards.folder.names import PRIVATE
from img2shards.folder.shard.open_shard import ShardTask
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
_ROWS_PER_WORKER = 200
_MOST_HOSTS = 5
_BLOCK = 4096
_Z_95 = 1.96


@dataclass
class _Recorder:
    """Passes a run's progress on, and keeps how many rows were done by when."""

    observer: DownloadObserver
    history: list[tuple[float, int]] = field(default_factory=list)

    def notice(self, text: str) -> None:
        self.observer.notice(text)

    def count(self, stage: str, done: int, total: int) -> None:
        self.observer.count(stage, done, total)

    def progress(self, progress: Progress) -> None:
        self.history.append((progress.seconds, progress.rows))
        self.observer.progress(progress)


def seconds_per_row(history: list[tuple[float, int]]) -> float:
    """Without the start and the wait for the last replies, which a run has only once."""
    rows = history[-1][1]
    first = next((point for point in reversed(history) if point[1] <= 0.2 * rows), (0.0, 0))
    last = next(point for point in history if point[1] >= 0.8 * rows)
    return (last[0] - first[0]) / (last[1] - first[1])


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


def _fetch_sample(folder: Folder, job: Job, settings: Settings, rows: pa.Table, observer: DownloadObserver) -> Tally:
    run = replace(run_options(settings), rank=0, world_size=1, distributor="multiprocessing")
    workers = min(run.processes_count or usable_cores(), math.ceil(rows.num_rows / _ROWS_PER_WORKER))
    size = min(job.setting("number_sample_per_shard"), math.ceil(rows.num_rows / workers))
    parts = (ShardRows(start // size, rows.slice(start, size), None) for start in range(0, rows.num_rows, size))
    with open_engine(folder, "estimate", run, observer) as engine:
        tally = Tally(observer, engine, total_rows=rows.num_rows)
        fetch_shards(engine, job, settings, map(ShardTask.from_list, parts), tally, None, lambda: None)
    return tally


def _hosts(folder: Folder, job: Job, shards: int, sample: ListSample) -> list[HostEstimate]:
    saved = None
    if job.format.suffix is not None:
        tables = (read_metadata(folder.storage, job.naming.stem(shard), ["status"]) for shard in range(shards))
        statuses = [status for table in tables for status in table["status"].to_pylist()]
        saved = Counter(host for host, status in zip(sample.hosts, statuses, strict=True) if status == "success")
    return [
        HostEstimate(host, share, sample.hosts.count(host), None if saved is None else saved[host])
        for host, share in list(sample.host_shares.items())[:_MOST_HOSTS]
    ]


def _disk_bytes(root: Path) -> int:
    """In whole blocks, which adds much to the small files of the files format."""
    files = (path for path in root.rglob("*") if path.is_file() and PRIVATE not in path.relative_to(root).parts)
    return sum(math.ceil(path.stat().st_size / _BLOCK) * _BLOCK for path in files)


def _times(settings: Settings, tally: Tally, history: list[tuple[float, int]], rows: int) -> tuple[float, float]:
    """For the whole list: at the sample's pace, and at the most that the CPU and the caps allow."""
    end, fetch = tally.progress(), settings.fetch
    cores = min(run_options(settings).processes_count or usable_cores(), usable_cores())
    least = max(
        end.cpu_seconds / end.rows / cores,
        end.fetched_rows / end.rows / (fetch.max_requests_per_second or math.inf),
        end.fetched_bytes / end.rows / (fetch.max_bandwidth or math.inf),
    )
    paced, rest = max(least, seconds_per_row(history)), rows - end.rows
    return end.seconds + paced * rest, end.seconds + least * rest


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
            sample = draw_sample(_chunks(url_list, observer), options.sample_size, options.seed)
        if sample is None:
            raise ListError("The list has no rows, so there is nothing to estimate.")
        job = Job(settings.shaping(), [Segment(0, [], {})], encode_schema(sample.rows.schema), url_list.boxes_column)
        job.base_directory = os.getcwd() if settings.fetch.allow_local_files else None
        recorder = _Recorder(observer)
        tally = _fetch_sample(folder, job, settings, sample.rows, recorder)
        seconds, least_seconds = _times(settings, tally, recorder.history, sample.list_rows)
        hosts, disk_bytes = _hosts(folder, job, tally.shards, sample), _disk_bytes(Path(scratch))
    summary = tally.summary(output, complete=True, min_success_rate=settings.download.min_success_rate)
    scale = sample.list_rows / summary.rows
    return Estimate(
        rows=sample.list_rows,
        sampled=summary.rows,
        success_rate=summary.success_rate,
        success_interval=success_interval(summary.saved, summary.rows, sample.list_rows),
        images=round(summary.saved * scale),
        reasons={reason: round(count * scale) for reason, count in summary.reasons.items()},
        download_bytes=round(tally.progress().fetched_bytes * scale),
        disk_bytes=round(disk_bytes * scale),
        seconds=seconds,
        least_seconds=least_seconds,
        limited_by=summary.limited_by,
        hosts=hosts,
        exit_code=summary.exit_code,
    )
