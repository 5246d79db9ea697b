import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from img2shards.lists.files.source import LocalFile
from img2shards.lists.readers.detect import open_reader
from img2shards.lists.readers.reader import BATCH_BYTES, ReadRequest
from img2shards.lists.readers.tables import read_table
from img2shards.options.lists import ListOptions
from tests.lists.reading import urls

COLUMNS = {"url": urls(600), "text": ["twenty kB " * 2000] * 600}
TABLE = pa.table(COLUMNS)
WRITERS = {
    "parquet": lambda path: pq.write_table(TABLE, path),
    "csv": lambda path: path.write_text("\n".join(map(",".join, [COLUMNS, *zip(*COLUMNS.values(), strict=True)]))),
    "jsonl": lambda path: path.write_text("\n".join(map(json.dumps, TABLE.to_pylist()))),
    "records": lambda path: path.write_text(json.dumps(TABLE.to_pylist())),
    "arrays": lambda path: path.write_text(json.dumps(COLUMNS)),
}


@pytest.mark.parametrize("format", [*WRITERS, "table"])
def test_a_batch_of_wide_rows_is_bounded_in_bytes(tmp_path, format):
    if format == "table":
        reader = read_table(TABLE)
    else:
        WRITERS[format](path := tmp_path / f"list.{format}")
        reader = open_reader(LocalFile(str(path)), ReadRequest(ListOptions()))
    sizes = [len(batch.numbers) for batch in reader.batches(["url", "text"])]
    assert sum(sizes) == 600
    assert max(sizes) * 20_000 < 1.1 * BATCH_BYTES
