"""What a machine's workers share, each part alone by CPU time, and the number of cores at which it would bind.

    python -m benchmarks.serial [PHOTOS]

It makes no request, and needs no quiet machine. A part binds when so many cores' workers keep it busy all the time.
"""

import contextlib
import importlib
import itertools
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

SHARD_ROWS = 10_000
_WORKERS = 64
_BEAT_SECONDS = 4.0


@dataclass
class Beating:
    """Stands in for a download's worker: it sends a real one's heartbeat, and does nothing else."""

    counts: dict[str, int]
    status: Any
    uses_pandas = False

    def serve(self, parent: Any) -> None:
        parent.listen(lambda message: None)
        while not threading.Event().wait(0.25):
            parent.heartbeat(self.counts, {os.getpid(): (1, 1), -os.getpid(): (1, 1)}, self.status)


class _MeasuredError(Exception):
    pass


def _cpu_seconds(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    start = clock()
    work()
    return clock() - start


def _download(scratch: Path, rows: int, **options: Any) -> float:
    """The parent's CPU seconds. Every row is of a blocked host, which only workers notice, so they are soon done."""
    import img2shards

    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "blocked.txt").write_text("blocked.invalid\n")
    lines = (
        f"https://blocked.invalid/photos/{row:040}.jpg\tA caption as long as the usual one, {row}\n"
        for row in range(rows)
    )
    (folder / "list.tsv").write_text("url\tcaption\n" + "".join(lines))
    options = {"blocked_domains": folder / "blocked.txt", "processes_count": 2, "log_format": "none"} | options
    return _cpu_seconds(lambda: img2shards.download(folder / "list.tsv", output_folder=folder / "out", **options))


def parent_costs(scratch: Path) -> tuple[float, float, float]:
    """The parent's seconds for a row, for a shard, and for one second of one worker's heartbeats."""
    from img2shards.execution.engine import Engine

    run, statuses, clocks = Engine.run, [], []

    def cost(rows: int, shard_rows: int) -> float:
        return _download(scratch, rows, number_sample_per_shard=shard_rows)

    def listening(engine: Engine, work: Any, stream: Any, report: Any) -> None:
        run(
            engine,
            work,
            stream,
            lambda event: statuses.extend(getattr(event, "statuses", {}).values()) or report(event),
        )

    def beating(engine: Engine, work: Any, stream: Any, report: Any) -> None:
        def timing(event: Any) -> None:
            report(event)
            heard.update(event.statuses)
            if len(heard) == _WORKERS:
                clocks.append((time.monotonic(), time.process_time()))
                if clocks[-1][0] - clocks[0][0] > _BEAT_SECONDS:
                    raise _MeasuredError

        heard: set[str] = set()
        run(
            engine,
            Beating({"rows": 70, "saved": 60, "bytes": 10**7}, json.loads(json.dumps(statuses[-1]))),
            stream,
            timing,
        )

    with patch.object(Engine, "run", listening):
        cost(100, 50)
    few, many, cut_small = (
        cost(2 * SHARD_ROWS, SHARD_ROWS),
        cost(12 * SHARD_ROWS, SHARD_ROWS),
        cost(2 * SHARD_ROWS, 100),
    )
    shard = (cut_small - few) / 198
    with patch.object(Engine, "run", beating), contextlib.suppress(_MeasuredError):
        _download(scratch, _WORKERS, number_sample_per_shard=1, processes_count=_WORKERS)
    (began, cpu_before), (ended, cpu_after) = clocks[0], clocks[-1]
    return ((many - few) / 10 - shard) / SHARD_ROWS, shard, (cpu_after - cpu_before) / (ended - began) / _WORKERS


def cap_seconds(scratch: Path) -> float:
    """The one lock that workers share for each row, and only under a cap such as --max_requests_per_second."""
    from img2shards.fetch.caps import Rate

    with (scratch / "rate").open("w+b") as file:
        rate = Rate(file.fileno(), 1e12, 1)
        return _cpu_seconds(lambda: [rate.take(1, on_credit=False) for _ in range(50_000)]) / 50_000


def seal_costs(scratch: Path, photos: list[bytes], rows: int = 5000) -> tuple[float, float]:
    """The CPU seconds that a row takes to seal, and the seconds that a shard's renames hold the output folder."""
    from img2shards.downloader.worker.decoders import Processor
    from img2shards.execution.engine import Engine
    from img2shards.execution.messages import Done
    from img2shards.folder.folder import Folder
    from img2shards.folder.shard.open_shard import OpenShard
    from img2shards.folder.shard.seal import Staging

    costs, commit = {}, Staging.commit

    def timed_commit(*arguments: Any, **keywords: Any) -> None:
        costs["commit"] = _cpu_seconds(lambda: commit(*arguments, **keywords), time.monotonic)

    def sealing(engine: Engine, work: Any, stream: Any, report: Any) -> None:
        (task,) = stream.tasks
        with contextlib.closing(OpenShard(Folder(work.url, work.storage), work.job, task.payload)) as shard:
            todo, process = shard.advance(), Processor(work.images, work.hashes)
            for row, sample in zip(todo, itertools.cycle([process(todo[0], photo) for photo in photos])):
                shard.record(row.index, sample)
            costs["seal"] = _cpu_seconds(lambda: report(Done(task.number, shard.advance())))

    with patch.object(Engine, "run", sealing), patch.object(Staging, "commit", timed_commit):
        _download(scratch, rows)
    return costs["seal"] / rows, costs["commit"]


def main(folder: Path) -> None:
    from benchmarks.floor import floor_milliseconds

    photos = [path.read_bytes() for path in sorted(folder.glob("*.jp*g"))[:200]]
    image = floor_milliseconds(photos, resize=True, rounds=3) / 1000
    with tempfile.TemporaryDirectory() as name:
        (row, shard, beats), cap, (seal, commit) = (
            parent_costs(Path(name)),
            cap_seconds(Path(name)),
            seal_costs(Path(name), photos),
        )
    print(
        f"A row is taken to cost a worker only the bare codec loop, {image * 1e3:.2f} ms, so these are lower bounds.\n"
    )
    print("| Part | Cost | Binds at, in cores |\n|---|---|---|")
    parent = (row + shard / SHARD_ROWS) / image + beats
    costs = f"{row * 1e6:.1f} µs a row, {shard * 1e3:.2f} ms a shard, {beats:.3%} of a core for each worker"
    print(f"| The parent | {costs} | {1 / parent:,.0f} |")
    print(f"| A cap's shared counter | {cap * 1e6:.1f} µs a row | {image / cap:,.0f} |")
    print(f"| Renames in the output folder | {commit * 1e3:.1f} ms a shard | {SHARD_ROWS * image / commit:,.0f} |")
    print(f"| The seal | {seal * 1e6:.0f} µs a row | Never: each worker seals its own shards, on its own core |")


if __name__ == "__main__":
    # By its own name, since workers cannot import a class from __main__.
    importlib.import_module("benchmarks.serial").main(Path(sys.argv[1] if len(sys.argv) > 1 else "../shared/photos"))
