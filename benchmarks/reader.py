"""Undecoded samples a second: ShardStream against the webdataset library, on the same tars in the page cache.

.venv-slow/bin/python benchmarks/reader.py
"""

import argparse
import hashlib
import json
import platform
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa
import webdataset

from img2shards.records import Picture, Sample
from img2shards.store.folder import Folder
from img2shards.store.job.record import Job, Segment, write_job
from img2shards.store.shard.seal import count_outcomes, metadata_table, seal
from img2shards.torch import ShardStream

_BUFFER = 1000


def write_shards(path: Path, shards: int, per_shard: int, image_bytes: int) -> int:
    """Nothing is decoded, so random bytes stand in for images. Gives their total size."""
    folder, chance, total = Folder(path), random.Random(0), 0
    folder.prepare()
    job = Job({"number_sample_per_shard": per_shard}, [Segment(0, [], {}, shard_count=shards)])
    write_job(folder, job)
    for shard in range(shards):
        images = [chance.randbytes(chance.randint(image_bytes // 2, image_bytes * 3 // 2)) for _ in range(per_shard)]
        total += sum(map(len, images))
        rows = {
            "caption": [f"a caption of ordinary length, for picture number {row}" for row in range(per_shard)],
            "url": [f"https://images.example/{shard}/{row}.jpg" for row in range(per_shard)],
        }
        outcomes = [
            Sample(Picture(image, "jpg", 256, 256, 500, 375, "{}"), hashlib.sha256(image).hexdigest())
            for image in images
        ]
        metadata, marker = metadata_table(job, shard, pa.table(rows), outcomes), count_outcomes(per_shard, [], "", None)
        seal(folder, job, shard, metadata, images, marker, start_time=time.time(), replacing=False)
    return total


def seconds_to_read(open_samples: Callable[[], Iterable[dict[str, Any]]], field: str, expected: int) -> float:
    start = time.perf_counter()
    total = sum(len(sample[field]) for sample in open_samples())
    seconds = time.perf_counter() - start
    if total != expected:
        raise SystemExit(f"A reader gave {total:,} bytes of images, not {expected:,}.")
    return seconds


def compare(path: Path, shuffle: bool, samples: int, size: int, rounds: int) -> dict[str, float]:
    tars = sorted(map(str, path.glob("*.tar")))

    def ours() -> Any:
        return ShardStream(path, shuffle=shuffle, buffer_size=_BUFFER)

    def theirs() -> Any:
        dataset = webdataset.WebDataset(tars, shardshuffle=len(tars) if shuffle else False)
        return dataset.shuffle(_BUFFER) if shuffle else dataset

    # In turns, so that a busy moment of the machine falls on both.
    times = [(seconds_to_read(ours, "image", size), seconds_to_read(theirs, "jpg", size)) for _ in range(rounds)]
    stream, library = (samples / statistics.median(each) for each in zip(*times, strict=True))
    return {"shardstream": stream, "webdataset": library, "ratio": stream / library}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shards", type=int, default=4)
    parser.add_argument("--samples_per_shard", type=int, default=5000)
    parser.add_argument("--image_bytes", type=int, default=25_000, help="the mean; about that of a 256 px JPEG")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    samples = options.shards * options.samples_per_shard
    with tempfile.TemporaryDirectory() as scratch:
        size = write_shards(Path(scratch), options.shards, options.samples_per_shard, options.image_bytes)
        results = {
            name: compare(Path(scratch), shuffle, samples, size, options.rounds)
            for name, shuffle in (("in order", False), ("shuffled", True))
        }
    if options.json:
        print(json.dumps(results))
    else:
        print(
            f"{samples:,} undecoded samples, {size / 1e6:,.0f} MB, one process, median of {options.rounds}. "
            f"Python {platform.python_version()}, webdataset {version('webdataset')}. Only ShardStream checks CRCs."
        )
        print("\n| Order | ShardStream, samples/s | webdataset, samples/s | Ratio |\n|---|---|---|---|")
        for name, rates in results.items():
            print(f"| {name} | {rates['shardstream']:,.0f} | {rates['webdataset']:,.0f} | {rates['ratio']:.2f}× |")
    return 0 if all(rates["ratio"] >= 1 for rates in results.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
