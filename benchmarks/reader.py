"""ShardStream beside webdataset, litdata and datago on the same images, and from a slow store beside local disk.

.venv-slow/bin/python -m benchmarks.reader
"""

import argparse
import hashlib
import io
import itertools
import json
import os
import platform
import random
import shutil
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# litdata reads the first as it is imported.
os.environ.update(LITDATA_DISABLE_VERSION_CHECK="1", AWS_EC2_METADATA_DISABLED="true", NO_PROXY="127.0.0.1")

import litdata
import pyarrow as pa
import webdataset
from litdata.streaming import Cache
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.slow_bucket import slow_bucket
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job, Segment, write_job
from img2shards.folder.shard.seal import count_outcomes, metadata_table, seal
from img2shards.machine import ordered_map
from img2shards.records import Picture, Sample
from img2shards.storage.remote import connect
from img2shards.torch import ShardLoader, ShardStream
from img2shards.train.source import BLOCK

_BUFFER, _BATCH, _SIDE, _WORKERS = 1000, 50, 256, 2
_DELAY = 0.05
_STOP = 0.75
"""The part of an epoch that is done at the checkpoint."""


def jpeg(seed: int) -> bytes:
    """Smooth noise, which takes as many bytes as a photo of its size."""
    noise, file = Image.frombytes("RGB", (24, 24), random.Random(seed).randbytes(24 * 24 * 3)), io.BytesIO()
    noise.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return file.getvalue()


def write_datasets(root: Path, shards: int, per_shard: int) -> int:
    """The same samples as our tars and in litdata's format. Gives the bytes of the images."""
    folder, pool, total = Folder(root / "shards"), list(map(jpeg, range(200))), 0
    folder.prepare()
    job = Job({"number_sample_per_shard": per_shard}, [Segment(0, [], {}, shard_count=shards)])
    write_job(folder, job)
    (root / "litdata").mkdir()
    chunks = Cache(str(root / "litdata"), chunk_size=per_shard)
    for shard in range(shards):
        images = random.Random(shard).choices(pool, k=per_shard)
        total += sum(map(len, images))
        captions = [f"a caption of ordinary length, for picture number {row}" for row in range(per_shard)]
        rows = {"caption": captions, "url": [f"https://images.example/{shard}/{row}.jpg" for row in range(per_shard)]}
        outcomes = [
            Sample(Picture(image, "jpg", _SIDE, _SIDE, 500, 375, "{}"), hashlib.sha256(image).hexdigest())
            for image in images
        ]
        metadata, marker = metadata_table(job, shard, pa.table(rows), outcomes), count_outcomes(per_shard, [], "", None)
        seal(folder, job, shard, metadata, images, marker, start_time=time.time(), replacing=False)
        for row, (image, caption) in enumerate(zip(images, captions, strict=True)):
            chunks[shard * per_shard + row] = {"key": job.naming.key(shard, row), "image": image, "caption": caption}
    chunks.done()
    chunks.merge()
    return total


def collate(samples: list[dict[str, Any]], decode: bool) -> list[str]:
    """The same work for every reader. Only the keys go on, since moving pixels between processes costs all alike."""
    for sample in samples if decode else ():
        Image.open(io.BytesIO(sample.get("image") or sample["jpg"])).load()
    return [sample.get("key") or sample["__key__"] for sample in samples]


def ours(folder: Any, options: Mapping[str, Any], state: Any = None, **stream: Any) -> Any:
    loader = ShardLoader(ShardStream(folder, shuffle=True, buffer_size=_BUFFER, **stream), **options)
    if state:
        loader.load_state_dict(state)
    return loader


def with_webdataset(folder: Path, options: Mapping[str, Any], state: Any = None) -> Any:
    """It keeps no state, so it resumes by reading its way to the step."""
    tars = sorted(map(str, folder.glob("*.tar")))
    dataset = webdataset.WebDataset(tars, shardshuffle=len(tars), seed=0).shuffle(_BUFFER, rng=random.Random(0))
    return itertools.islice(DataLoader(dataset, **options), state, None)


def with_litdata(folder: Path, options: Mapping[str, Any], state: Any = None) -> Any:
    loader = litdata.StreamingDataLoader(litdata.StreamingDataset(str(folder), shuffle=True), **options)
    if state:
        loader.load_state_dict(state)
    return loader


class Datago(IterableDataset):
    """It reads tars only over HTTP, and always decodes them, on threads of its own. It shuffles only the shards."""

    def __init__(self, url: str, samples: int) -> None:
        source = {"url": url, "random_sampling": True, "concurrent_downloads": _WORKERS, "rank": 0, "world_size": 1}
        self._config = {"source_type": "webdataset", "source_config": source, "limit": samples}

    def __iter__(self) -> Iterator[str]:
        import datago

        datago.initialize_logging(log_level="error")
        client = datago.DatagoClient(json.dumps(self._config | {"samples_buffer_size": 64}))
        while sample := client.get_sample():
            yield sample.id


def loading(*, decode: bool, workers: int) -> dict[str, Any]:
    return {"batch_size": _BATCH, "num_workers": workers, "collate_fn": partial(collate, decode=decode)}


@dataclass
class Table:
    """Figures by row and reader, each the median of some rounds."""

    samples: int
    rounds: int
    rows: dict[str, dict[str, float]] = field(default_factory=dict)

    def rate(self, open_loader: Callable[[], Iterable[list[str]]], *, warm: bool = False) -> float:
        """Over a whole epoch, from opening the folder on or, if `warm`, from the first batch on."""
        start = time.perf_counter()
        batches = iter(open_loader())
        keys = list(next(batches))
        start, untimed = (time.perf_counter(), len(keys)) if warm else (start, 0)
        keys += itertools.chain.from_iterable(batches)
        seconds = time.perf_counter() - start
        if not len(keys) == len(set(keys)) == self.samples:
            raise SystemExit(f"A reader gave {len(keys):,} samples, {len(set(keys)):,} distinct, of {self.samples:,}.")
        return (self.samples - untimed) / seconds

    def add(self, row: str, measure: Callable[[Any], float], readers: Mapping[str, Any]) -> None:
        # In turns, so that a busy moment of the machine falls on all.
        rounds = [{name: measure(reader) for name, reader in readers.items()} for _ in range(self.rounds)]
        self.rows[row] = {name: statistics.median(each[name] for each in rounds) for name in readers}

    def show(self) -> None:
        """Each figure is followed by its ratio to the first of its row."""
        names = list(dict.fromkeys(itertools.chain(*self.rows.values())))
        print(f"\n| | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
        for row, figures in self.rows.items():
            cells = {name: f"{figure:,.0f} ({figure / figures[names[0]]:.2f})" for name, figure in figures.items()}
            print(f"| {row} | {' | '.join(cells.get(name, '') for name in names)} |", flush=True)


def milliseconds_to_a_batch(open_loader: Callable[[], Iterable[Any]]) -> float:
    start = time.perf_counter()
    batches = iter(open_loader())
    next(batches)
    return (time.perf_counter() - start) * 1000


def state_at(loader: Any, step: int) -> Any:
    for _ in itertools.islice(loader, step):
        pass
    return loader.state_dict() if hasattr(loader, "state_dict") else step


_WORKLOADS = {
    "Samples/s, undecoded, one process": loading(decode=False, workers=0),
    f"Samples/s, decoded, {_WORKERS} workers": loading(decode=True, workers=_WORKERS),
}


def compare_readers(root: Path, table: Table) -> None:
    readers = {
        "ShardStream": partial(ours, root / "shards"),
        "webdataset": partial(with_webdataset, root / "shards"),
        "litdata": partial(with_litdata, root / "litdata"),
    }
    with slow_bucket(root, 0) as (server, _):
        last = max(root.glob("shards/*.tar")).stem
        datago = Datago(f"{server['endpoint_url']}/bucket/shards/{{00000..{last}}}.tar", table.samples)
        for row, options in _WORKLOADS.items():
            loaders = {name: partial(reader, options) for name, reader in readers.items()}
            if options["num_workers"] and find_spec("datago"):
                loaders["datago"] = partial(DataLoader, datago, _BATCH, num_workers=1, collate_fn=list)
            table.add(row, table.rate, loaders)
    fresh = {name: partial(reader, loading(decode=False, workers=_WORKERS)) for name, reader in readers.items()}
    table.add("First batch, ms", milliseconds_to_a_batch, fresh)
    step = int(table.samples * _STOP) // _BATCH
    resumed = {name: partial(reader, state_at(reader(), step)) for name, reader in fresh.items()}
    table.add(f"First batch on resuming at {_STOP:.0%}, ms", milliseconds_to_a_batch, resumed)
    table.show()


def seconds_to_fetch(root: Path, storage_options: Mapping[str, Any]) -> float:
    """The floor under any reader in one process that uses s3fs, once it is connected."""
    filesystem, folder = connect("s3://bucket/shards", storage_options)
    filesystem.ls(folder)
    tars = {f"{folder}/{tar.name}": tar.stat().st_size for tar in root.glob("shards/*.tar")}
    blocks = [(path, at, min(at + BLOCK, size)) for path, size in tars.items() for at in range(0, size, BLOCK)]
    start = time.perf_counter()
    sum(ordered_map(lambda block: len(filesystem.cat_file(block[0], start=block[1], end=block[2])), blocks, 16))
    return time.perf_counter() - start


def compare_stores(root: Path, table: Table) -> None:
    with slow_bucket(root, _DELAY) as (storage_options, requests):
        remote = partial(ours, "s3://bucket/shards", storage_options=storage_options)
        cached = partial(remote, cache_dir=root / "cache")

        def filling(options: Mapping[str, Any]) -> Any:
            shutil.rmtree(root / "cache", ignore_errors=True)
            return cached(options)

        places = {"Local disk": partial(ours, root / "shards"), "S3": remote}
        places |= {"S3, filling the cache": filling, "S3, from the cache": cached}
        for row, options in _WORKLOADS.items():
            loaders = {name: partial(reader, options) for name, reader in places.items()}
            table.add(row, table.rate, loaders)
            uncached = {name: loaders[name] for name in ("Local disk", "S3")}
            table.add(f"{row}, after the first batch", partial(table.rate, warm=True), uncached)
        table.show()
        ceiling = statistics.median(table.samples / seconds_to_fetch(root, storage_options) for _ in range(3))
        print(f"\ns3fs alone, fetching the same blocks and dropping them, reaches {ceiling:,.0f} samples/s.")
        loader = cached(loading(decode=False, workers=_WORKERS))
        loader.set_epoch(1)
        before = requests.value
        table.rate(lambda: loader)
        print(f"\nS3 waits {_DELAY * 1000:.0f} ms before each reply. Requests in epoch 2: {requests.value - before}.")


def main() -> None:
    parts = {"readers": compare_readers, "stores": compare_stores}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--shards", type=int, default=8)
    parser.add_argument("--samples_per_shard", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    samples = options.shards * options.samples_per_shard
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LITDATA_CACHE_DIR"] = f"{scratch}/litdata-cache"
        size = write_datasets(Path(scratch), options.shards, options.samples_per_shard)
        os.sync()
        print(
            f"{samples:,} JPEGs, {size / 1e6:,.0f} MB, shuffled, median of {options.rounds}. Python "
            f"{platform.python_version()}, webdataset {version('webdataset')}, litdata {version('litdata')}, "
            f"datago {version('datago') if find_spec('datago') else 'not installed'}."
        )
        for name in [options.only] if options.only else parts:
            parts[name](Path(scratch), Table(samples, options.rounds))


if __name__ == "__main__":
    main()
