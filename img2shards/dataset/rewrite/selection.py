"""Choose the samples that go into the new shards, at one bit for each."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from img2shards.dataset.digests import DigestSet
from img2shards.dataset.read.checked import images_of, read_samples
from img2shards.dataset.read.entries import computed_hash, entries_of, sample_rows
from img2shards.dataset.read.manifest import Manifest, running_total
from img2shards.dataset.rewrite.listed import MATCHED_COLUMNS, Listed
from img2shards.errors import OptionError
from img2shards.hash_text import decode_hash
from img2shards.records import EXPECTED_HASH, HASH_NAMES
from img2shards.threads import ordered_map

_READERS = 4


@dataclass(frozen=True)
class Selection:
    """The chosen samples are numbered through the source's shards, in stored order."""

    masks: list[pa.BooleanArray] | None
    """None where every sample is chosen."""
    starts: "array[int]"
    left_out: dict[str, int]
    """Samples, by the flag that excluded them."""

    def rows(self, manifest: Manifest, shard: int) -> pa.Table:
        rows = sample_rows(manifest, shard, None)
        return rows if self.masks is None else rows.filter(self.masks[shard])


def _require_hashes(manifest: Manifest, listed: Listed, columns: Sequence[str]) -> None:
    """Otherwise a takedown would remove nothing, and look done."""
    known = set(columns)
    if EXPECTED_HASH in columns and (verified := manifest.job.setting("verify_hash")):
        known.add(verified[1])
    if absent := sorted(listed.hash_names - known):
        recorded = " and ".join(name for name in HASH_NAMES if name in known)
        raise OptionError(
            f"The --{listed.flag} file has {absent[0]} hashes, but {manifest.folder.name} records "
            f"{recorded or 'no hash'}. Name those samples by {recorded + ', ' if recorded else ''}key or URL."
        )


def _matched_cells(rows: pa.Table, name: str) -> list[object]:
    cells: list[object] = rows[name].to_pylist()
    if name != EXPECTED_HASH:
        return cells
    return [digest.hex() if isinstance(cell, str) and (digest := decode_hash(cell)) else None for cell in cells]


def _identities(manifest: Manifest, shard: int, rows: pa.Table, column: str | None) -> Iterable[str | bytes | None]:
    """What makes two samples the same: the hash of the download or, where none was saved, the stored bytes."""
    if column is None:
        return images_of(read_samples(manifest, shard, entries_of(rows)))
    values: list[str | None] = rows[column].to_pylist() if column in rows.column_names else [None] * rows.num_rows
    return values


def select(
    manifest: Manifest,
    columns: Sequence[str],
    files: Sequence[Listed],
    drop_duplicates: bool,
    on_progress: Callable[[int, int], None],
) -> Selection:
    if not files and not drop_duplicates:
        return Selection(None, manifest.starts, {})
    for listed in files:
        _require_hashes(manifest, listed, columns)
    masks, seen = [], DigestSet()
    left_out = Counter(dict.fromkeys([listed.flag for listed in files] + ["drop_duplicates"] * drop_duplicates, 0))
    tables = ordered_map(lambda shard: sample_rows(manifest, shard, MATCHED_COLUMNS), manifest.shards, _READERS)
    for shard, rows in enumerate(tables):
        chosen = [True] * rows.num_rows
        for listed in files:
            present = (name for name in MATCHED_COLUMNS if name in rows.column_names)
            cells = zip(*(_matched_cells(rows, name) for name in present), strict=True)
            for index, named in enumerate(map(listed.names, cells)):
                if chosen[index] and named != (listed.flag == "keep"):
                    chosen[index] = False
                    left_out[listed.flag] += 1
        if drop_duplicates:
            indexes = [index for index, wanted in enumerate(chosen) if wanted]
            remaining = rows.filter(pa.array(chosen, pa.bool_()))
            identities = _identities(manifest, shard, remaining, computed_hash(columns))
            for index, identity in zip(indexes, identities, strict=True):
                if identity is not None and not seen.add(identity):
                    chosen[index] = False
                    left_out["drop_duplicates"] += 1
        masks.append(pa.array(chosen, pa.bool_()))
        on_progress(shard + 1, len(manifest.shards))
    for listed in files:
        listed.refuse_near_miss()
    return Selection(masks, running_total(mask.true_count for mask in masks), dict(left_out))
