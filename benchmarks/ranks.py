"""What the list costs one rank of many, against one reader of all of it. It needs no server and fetches nothing.

python -m benchmarks.ranks [ROWS]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
import pyarrow.csv
import pyarrow.parquet as pq

ROWS = 20_000_000
WORLD_SIZE = 64
_PART = 1 << 20
"""pyarrow's own size for a row group, so each holds rows of every rank."""
_MADE_UP = """
    SELECT 'https://host' || range % 977 || '.example.test/' || md5(range::TEXT) || '/' || range || '.jpg' AS url,
           'a photo of ' || md5((range + 1)::TEXT) || ' on a table' AS caption FROM range(?, ?)
"""
_READ = """
import sys, time
from img2shards.downloader.open_list import open_url_list
from img2shards.folder.folder import Folder
from img2shards.folder.job.record import Segment
from img2shards.folder.job.sharding import list_entries, split_list
from img2shards.options.settings import Settings

path, rank, world_size = sys.argv[1:]
start = time.process_time()
settings = Settings.of({"url_list": path, "rank": rank, "world_size": world_size})
url_list = open_url_list(settings, Folder(path + ".shards"))
segment = Segment(0, list_entries(url_list), {}, list_rules=url_list.rules)
parts = split_list(url_list, [segment], 10_000, lambda shards: any(map(settings.run.owns, shards)))
print(sum(len(part.rows) for part in parts), time.process_time() - start)
"""
"""What a download's first process does with its list. Libraries that only this needs are imported on its time."""


def _write(path: Path, rows: int) -> None:
    parts = (duckdb.sql(_MADE_UP, params=[at, min(at + _PART, rows)]).to_arrow_table() for at in range(0, rows, _PART))
    first = next(parts)
    plain = pyarrow.csv.WriteOptions(delimiter="\t", quoting_style="none")
    is_parquet = path.suffix == ".parquet"
    with (
        pq.ParquetWriter(path, first.schema)
        if is_parquet
        else pyarrow.csv.CSVWriter(path, first.schema, write_options=plain) as writer
    ):
        writer.write_table(first)
        for part in parts:
            writer.write_table(part)


def _read(path: Path, rank: int, world_size: int) -> tuple[int, float]:
    command = [sys.executable, "-c", _READ, str(path), str(rank), str(world_size)]
    rows, seconds = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    return int(rows), float(seconds)


def compare(scratch: Path, rows: int = ROWS) -> None:
    for name, count in (("ranks.parquet", rows), ("ranks.tsv", rows // 4)):
        _write(path := scratch / name, count)
        (all_rows, whole), (own_rows, own) = _read(path, 0, 1), _read(path, WORLD_SIZE - 1, WORLD_SIZE)
        path.unlink()
        if (
            all_rows != count
            or own_rows != sum(shard % WORLD_SIZE == WORLD_SIZE - 1 for shard in range(count // 10_000)) * 10_000
        ):
            raise SystemExit(f"{name} gave {all_rows:,} rows to one reader, and {own_rows:,} to the last rank.")
        print(
            f"{count:,} rows of {path.suffix[1:]}: one reader of all takes {whole:.1f} s of CPU, and the last of "
            f"{WORLD_SIZE} ranks {own:.2f} s for its {own_rows:,} rows ({own / whole:.3f}x)",
            flush=True,
        )


CHECKS = {"ranks": lambda site: compare(site.scratch)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="img2shards-bench-") as folder:
        compare(Path(folder), *map(int, sys.argv[1:]))
