"""The records at the top of a new set: the samples that a reshard left out and why, and each sample's class row."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from img2shards.curate.near_duplicates import Indexes
from img2shards.curate.selection.files import store_earlier_copies
from img2shards.curate.selection.pictures import NONE
from img2shards.curate.selection.rules import Selection
from img2shards.curate.selection.samples import HASH, NUMBER, key_text
from img2shards.dataset.provenance import CLASS_ROWS, CLASS_ROWS_SCHEMA, DROPPED, DROPPED_SCHEMA
from img2shards.dataset.schema import conform
from img2shards.folder.folder import Folder
from img2shards.records import URL
from img2shards.storage.local import StagedFile


def _dropped(found: Selection) -> Iterator[pa.Table]:
    table, sources, chosen = found.table, found.table.sources, found.chosen
    keepers = np.arange(sources.total) if found.keepers is None else found.keepers
    store_earlier_copies(table)
    is_keeper = np.zeros_like(chosen)
    is_keeper[keepers[~chosen | table.mask_of("SELECT number FROM earlier_copies")]] = True
    numbers = np.flatnonzero(is_keeper := is_keeper & chosen)
    own_keys = (rows["key"].cast(pa.large_string()).combine_chunks() for _, rows in table.scan([], is_keeper))
    keys = (
        key_text(pa.array(numbers), sources)
        if found.renumbered
        else pa.chunked_array(own_keys, pa.large_string()).combine_chunks()
    )

    def with_kept_key(rows: pa.Table, own: Indexes) -> pa.Table:
        places = pa.array(numbers.searchsorted(keepers[own]), mask=~is_keeper[keepers[own]])
        return conform(rows.append_column("kept_key", keys.take(places)), DROPPED_SCHEMA)

    for shard, rows in table.scan([URL, HASH], ~chosen):
        own = np.asarray(rows[NUMBER])
        columns = {
            "source": pa.repeat(sources.source_of(shard), len(own)),
            "key": rows["key"],
            URL: rows[URL],
            "hash": rows[HASH],
        }
        columns["rule"] = pa.array(list(found.left_out)).take(found.rules[own])
        if found.junk:
            columns["detail"] = pa.array(
                np.where(found.junk["tiny"][own], "tiny", "blank"),
                mask=~np.logical_or(*(each[own] for each in found.junk.values())),
            )
        yield with_kept_key(pa.table(columns), own)
    for batch in table.database.table("earlier_copies").to_arrow_reader():
        rows = with_kept_key(pa.table(batch), np.asarray(batch["number"]))
        yield rows.filter(rows["kept_key"].is_valid())


def _class_rows(found: Selection) -> Iterator[pa.Table]:
    if (places := found.class_rows) is not None:
        for _, rows in found.table.scan([], found.chosen & (places != NONE)):
            keys = key_text(rows[NUMBER], found.table.sources) if found.renumbered else rows["key"]
            yield conform(pa.table({"key": keys, "place": places[np.asarray(rows[NUMBER])]}), CLASS_ROWS_SCHEMA)


def write_records(found: Selection, destination: Folder, temporary: Path) -> None:
    """The copies that earlier reshards dropped are carried on, so that a takedown can still follow their URLs."""
    for name, schema, tables in ((DROPPED, DROPPED_SCHEMA, _dropped), (CLASS_ROWS, CLASS_ROWS_SCHEMA, _class_rows)):
        with StagedFile(temporary) as file:
            count = 0
            with pq.ParquetWriter(file, schema, write_page_checksum=True) as writer:
                for rows in tables(found):
                    writer.write_table(rows)
                    count += len(rows)
            file.finish()
            if count:
                destination.storage.publish(file.path, name)
                destination.storage.flush()
