"""Make folders of shards without a download: ours through the real writer, img2dataset's as it lays them out."""

import hashlib
import io
import json
import tarfile
from functools import cache
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq

from img2shards.curate.reshard.run import run_reshard
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Job, Segment, write_job
from img2shards.folder.shard.seal import count_outcomes, metadata_table, seal
from img2shards.options.job import RunOptions, StorageOptions
from img2shards.options.reshard import ReshardOptions
from img2shards.records import Failure, Picture, Sample
from tests.running import picture

FORMATS = ("webdataset", "parquet", "files", "tfrecord")
UNEVEN = (7, 0, 12, 1, 9)
"""Samples per shard. Each shard also has one failed row, its second."""

image = cache(picture)


def sample_of(shard, row, copies=None):
    """What a reader should give, with the URL and the hash. `copies` maps keys to the seed of their image."""
    key = f"{shard:05d}{row:03d}"
    data = image((copies or {}).get(key, int(key)))
    url, digest = f"http://host{shard % 2}.test/{key}.jpg", hashlib.sha256(data).hexdigest()
    return {"key": key, "image": data, "caption": f"caption {key} é", "url": url, "sha256": digest}


def plain(samples):
    return [{name: sample[name] for name in ("key", "image", "caption")} for sample in samples]


def keys(samples):
    return [sample["key"] for sample in samples]


def build(path, counts=UNEVEN, format="webdataset", *, copies=None, caption=None, size=None, **settings):
    """Gives the samples in stored order. `size` maps a key to the width and height that are recorded."""
    folder, samples = Folder(path), []
    folder.prepare()
    settings = {"output_format": format, "number_sample_per_shard": 1000} | settings
    job = Job(settings, [Segment(0, [], {}, shard_count=len(counts))])
    write_job(folder, job)
    for shard, count in enumerate(counts):
        rows = [sample_of(shard, row, copies) | ({"caption": caption} if caption else {}) for row in range(count + 1)]
        outcomes = [
            Sample(
                Picture(row["image"], "jpg", *(size(row["key"]) if size else (96, 64)), 300, 200, "{}"), row["sha256"]
            )
            for row in rows
        ]
        failed = min(1, count)
        outcomes[failed] = failure = Failure("http_404", "HTTP 404")
        table = pa.table({name: [row[name] for row in rows] for name in ("caption", "url")})
        images = [None if index == failed else row["image"] for index, row in enumerate(rows)]
        marker = count_outcomes(len(rows), [failure], "digest", None)
        table = metadata_table(job, shard, table, outcomes)
        seal(folder, job, shard, table, images, marker, failures=[failure], start_time=0, replacing=False)
        samples += rows[:failed] + rows[failed + 1 :]
    return samples


def build_foreign(path, counts=UNEVEN, format="webdataset"):
    """Rows out of order, PAX headers, no checksums and no job.json. Gives the samples in stored order."""
    path.mkdir(exist_ok=True)
    samples = []
    for shard, count in enumerate(counts):
        rows = [sample_of(shard, row) for row in reversed(range(count + 1))]
        records = [
            {name: row[name] for name in ("caption", "url", "key")}
            | {"status": "success", "error_message": None, "width": 96, "height": 64}
            | {"original_width": 300, "original_height": 200, "sha256": row["sha256"]}
            for row in rows
        ]
        records[0] |= {"status": "failed_to_download", "error_message": "HTTP Error 404: Not Found", "sha256": None}
        table = pa.Table.from_pylist(records)
        if format == "parquet":
            table = table.append_column("jpg", pa.array([None, *(row["image"] for row in rows[1:])], pa.binary()))
        else:
            with tarfile.open(path / f"{shard:05d}.tar", "w") as archive:
                for row, record in zip(rows[1:], records[1:], strict=True):
                    members = {"jpg": row["image"], "json": json.dumps(record).encode(), "txt": row["caption"].encode()}
                    for extension, data in members.items():
                        info = tarfile.TarInfo(f"{row['key']}.{extension}")
                        info.size, info.mtime = len(data), 1.5
                        archive.addfile(info, io.BytesIO(data))
        pq.write_table(table, path / f"{shard:05d}.parquet", row_group_size=5)
        statuses = {"success": count, "HTTP Error 404: Not Found": 1}
        stats = {"count": count + 1, "successes": count, "status_dict": statuses}
        (path / f"{shard:05d}_stats.json").write_text(json.dumps(stats))
        samples += rows[1:]
    return samples


def overwrite_bytes(path, found, replacement=None):
    """Damage a file in the middle of some bytes that it holds, keeping its size."""
    data = bytearray(path.read_bytes())
    at = data.index(found) + len(found) // 2
    replacement = replacement or bytes([data[at] ^ 1])
    data[at : at + len(replacement)] = replacement
    path.write_bytes(data)


def reshard(source, destination, count=lambda stage, done, total: None, work_dir=None, notice=print, **options):
    """In this process, which is quicker than the command."""
    sources = list(map(str, source if isinstance(source, list) else [source]))
    folder, run = Folder(destination, StorageOptions(work_dir=work_dir)), RunOptions(processes_count=1)
    return run_reshard(sources, folder, ReshardOptions(**options), run, SimpleNamespace(count=count, notice=notice))
