"""Read an Arrow IPC file or stream: Feather, and what Hugging Face's save_to_disk writes."""

from collections.abc import Generator, Sequence
from contextlib import closing

import pyarrow as pa

from img2shards.lists.files.source import ByteSource
from img2shards.lists.readers.columnar import columnar_reader, damage_reported, slices
from img2shards.lists.readers.reader import ListReader

FILE_SIGNATURE, STREAM_SIGNATURE = b"ARROW1", b"\xff\xff\xff\xff"


def read_arrow(source: ByteSource) -> ListReader:
    source.make_seekable()
    is_file = source.start().startswith(FILE_SIGNATURE)

    def stored_batches() -> Generator[pa.RecordBatch, None, None]:
        with damage_reported(source, "Arrow"), source.open() as stream:
            if is_file:
                file = pa.ipc.open_file(stream)
                yield from map(file.get_batch, range(file.num_record_batches))
                return
            yield from pa.ipc.open_stream(stream)
            # A stream that was cut between two batches reads without an error.
            stream.seek(-8, 2)
            if stream.read() != STREAM_SIGNATURE + bytes(4):
                raise OSError("its end marker is missing")

    def record_batches(names: Sequence[str]) -> Generator[pa.RecordBatch, None, None]:
        with closing(stored_batches()) as batches:
            for batch in batches:
                with damage_reported(source, "Arrow"):
                    (wanted := batch.select(list(names))).validate(full=True)  # Nothing else checks its offsets.
                yield from slices(wanted)

    with closing(stored_batches()) as batches:
        first = next(filter(len, batches), None)
    if first is None:
        return columnar_reader(source.label, "arrow", pa.schema([]), 0, record_batches)
    rows = max(len(first), len(first) * (source.size or 0) // max(first.get_total_buffer_size(), 1))
    return columnar_reader(source.label, "arrow", first.schema, rows, record_batches)
