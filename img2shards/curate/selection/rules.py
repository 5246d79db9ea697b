"""Apply the rules in their order, at a few bytes for each sample. Whatever needs more room is left to DuckDB."""

import hashlib
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from img2shards.curate.near_duplicates import Indexes
from img2shards.curate.selection.files import Matches
from img2shards.curate.selection.join import Join
from img2shards.curate.selection.named import Listed
from img2shards.curate.selection.pictures import NONE, Pictures
from img2shards.curate.selection.samples import NUMBER, Mask, SampleTable, free_name, spelled
from img2shards.curate.selection.split import class_rows, given_sides, split
from img2shards.curate.selection.taken_down import samples_in
from img2shards.dataset.query.columns import for_sql, sql_schema, stored_names
from img2shards.dataset.query.condition import require_one_condition
from img2shards.dataset.query.database import columns_read, user_errors
from img2shards.dataset.query.samples import Stream
from img2shards.dataset.read.manifest import Manifest
from img2shards.dataset.splits import SPLIT
from img2shards.errors import OptionError, UsageError
from img2shards.folder.takedowns import read_takedowns
from img2shards.images.signature import has_signature
from img2shards.options.format_names import IMAGEFOLDER
from img2shards.options.job import RunOptions
from img2shards.options.reshard import ReshardOptions
from img2shards.records import CAPTION, LABEL


class Selection:
    """Which samples of a table are chosen, and why the others are not."""

    def __init__(self, table: SampleTable) -> None:
        self.table = table
        self.chosen: Mask = np.ones(table.sources.total, bool)
        self.sides: dict[str | None, Mask] = {None: self.chosen}
        """The chosen samples of each side of the split, or under None all of them."""
        self.renumbered = False
        """The samples get new keys, since theirs may clash."""
        self.left_out: dict[str, int] = {}
        """Samples, by the first rule that excluded them."""
        self.rules = np.zeros(table.sources.total, np.int8)
        """For each sample that is left out, the place of its rule in `left_out`."""
        self.junk: dict[str, Mask] = {}
        self.keepers: Indexes | None = None
        """For each sample, the one that is kept in its place, or itself. None until a copy has been dropped."""
        self.class_rows: Indexes | None = None
        """For each sample, its place among the rows that its download has of its class, or NONE."""
        self.matches: dict[str, Matches] = {}
        self.joined = 0
        self.outcomes: dict[str, str] = {}
        """A digest of what each rule did. A later run on the same folder must come to the same."""

    def remove(self, rule: str, mask: Mask) -> None:
        removed, sources = mask[: len(self.chosen)] & self.chosen, self.table.sources
        self.chosen &= ~removed
        self.rules[removed] = len(self.left_out)
        self.left_out[rule], self.outcomes[rule] = int(np.count_nonzero(removed)), _digest(self.chosen)
        if not self.chosen.any():
            counts = ", ".join(f"--{flag} removes {count:,}" for flag, count in self.left_out.items())
            raise UsageError(f"{sources.name} has {sources.total:,} samples, and none is left: {counts}.")

    def remove_copies(self, rule: str, copies: Indexes, keepers: Indexes) -> None:
        """A keeper may be NONE."""
        now, gone = np.arange(len(self.chosen)), np.zeros_like(self.chosen)
        now[copies], gone[copies] = np.where(keepers == NONE, copies, keepers), True
        self.keepers = now if self.keepers is None else now[self.keepers]
        self.remove(rule, gone)


def _digest(mask: Mask) -> str:
    return hashlib.sha256(np.packbits(mask)).hexdigest()[:32]


class SetCondition:
    """A condition that sees all the samples that are left at once, as the table `samples`. Making one checks it."""

    def __init__(self, table: SampleTable, text: str) -> None:
        self._table, self._subject = table, f"--where {text!r}"
        # The text may end in a comment.
        self._query = f"SELECT {NUMBER}, ({text}\n) AS holds FROM samples"
        schema = sql_schema(table.schema)
        empty = Stream(schema.append(pa.field(NUMBER, pa.int64())), lambda: iter(()))
        with empty.registered(table.database, "samples"), user_errors(self._subject, schema):
            require_one_condition(table.database, text, "samples", self._subject, schema)
            self._columns = stored_names(table.schema, columns_read(table.database, self._query, schema))
        table.database.unregister("samples")

    def holds(self, chosen: Mask) -> Mask:
        table, schema = self._table, self._table.schema
        columns = {field.name: field.type for field in sql_schema(schema)} | {NUMBER: pa.int64()}
        tables = (
            for_sql(rows, schema).append_column(NUMBER, rows[NUMBER]) for _, rows in table.scan(self._columns, chosen)
        )
        table.store("samples", columns, tables)
        with user_errors(self._subject, sql_schema(schema)):
            first, second = (table.mask_of(f"FROM ({self._query}) WHERE holds") for _ in range(2))
        if not np.array_equal(first, second):
            raise OptionError(
                f"{self._subject} chooses other samples each time, so a resumed run or another rank would too. For a "
                'random tenth, use "md5_number(url) % 10 = 0". In a window, break ties with key.'
            )
        return first


def _taken_down(table: SampleTable, pictures: Pictures) -> Mask:
    """What one source has taken down, another may still hold."""
    mask = samples_in(record := table.sources.takedowns(), table.sources.manifests)
    unaware = [not record.signatures <= read_takedowns(each.folder).signatures for each in table.sources.manifests]
    unchecked = np.repeat(unaware, [each.total for each in table.sources.manifests]) & ~mask
    mask[unchecked] = list(map(bool, pictures.describe(unchecked, partial(has_signature, record.signatures))))
    return mask


def _tell_of_other_labels(found: Selection) -> None:
    if found.keepers is None or LABEL not in found.table.schema.names:
        return
    keepers = found.keepers
    numbers = np.flatnonzero(mask := np.bincount(keepers)[keepers] > 1)
    if not len(numbers):
        return
    rows = pa.concat_tables(rows for _, rows in found.table.scan([LABEL], mask))
    kept = rows.take(numbers.searchsorted(keepers[numbers]))
    pairs = enumerate(zip(rows[LABEL].to_pylist(), kept[LABEL].to_pylist(), strict=True))
    if differing := [(row, own, other) for row, (own, other) in pairs if own != other]:
        row, own, other = differing[0]
        found.table.observer.notice(
            f"{len(differing):,} of the copies that were left out had another label than the sample that was kept. "
            f"For one, {rows['key'][row]} is {own!r:.60}, and {kept['key'][row]} is {other!r:.60}. "
            "The table dropped says which rule left each out."
        )


def _has_repeated_keys(table: SampleTable, chosen: Mask) -> bool:
    keys = (rows.select(["key"]) for _, rows in table.scan([], chosen))
    table.store("repeats", {"key": pa.string()}, keys, "SELECT count(*) - count(DISTINCT key) FROM rows")
    return bool(table.value("FROM repeats"))


def select(table: SampleTable, options: ReshardOptions, run: RunOptions, references: Sequence[Manifest]) -> Selection:
    """It also gives the table the columns of --join, --caption_col and --label_col.

    The `references` are the folders of --drop_similar_to.
    """
    found, sources, notice = Selection(table), table.sources, table.observer.notice
    # Files and conditions are checked first, so that a mistake shows before any pass over the samples.
    join = Join(table, options) if options.join else None
    saved_as = join.saved_as if join else {}
    for role, name in ((CAPTION, options.caption_col), (LABEL, options.label_col)):
        if name:
            joined = spelled(name, list(saved_as))
            table.use_as(role, saved_as[joined] if joined else table.column(name, f"{role}_col"))
    where = SetCondition(table, options.where) if options.where else None
    files = {flag: Listed(table, flag, options, f"--{flag}") for flag in ("keep", "drop") if getattr(options, flag)}
    for file in files.values():
        file.require_hashes()
    if join:
        found.matches["join"], found.joined, found.outcomes["join"] = join.match()

    pictures, chosen = Pictures(table, options.distance, run, references), found.chosen

    def remove(rule: str, mask: Mask) -> None:
        found.remove(rule, mask)
        pictures.excused[: len(chosen)] = ~chosen

    def remove_pictures(rule: str, named: Mask) -> None:
        pictures.excused[: len(chosen)] |= named[: len(chosen)]
        remove(rule, pictures.with_copies(named, chosen))

    if "keep" in files:
        named, found.matches["keep"] = files["keep"].find()
        remove("keep", ~named)
    if "drop" in files:
        named, found.matches["drop"] = files["drop"].find()
        remove_pictures("drop", named)
    if (named := _taken_down(table, pictures)).any():
        remove_pictures("takedown", named)
    if where:
        remove("where", ~where.holds(chosen))
    if options.drop_junk:
        found.junk = pictures.junk(chosen)
        remove("drop_junk", np.logical_or(*found.junk.values()))
    if references:
        remove_pictures("drop_similar_to", np.arange(pictures.total) >= len(chosen))
    is_split_now_or_later = options.split or options.output_format != IMAGEFOLDER
    if is_split_now_or_later and LABEL in table.schema.names and not spelled(options.label_col or "", list(saved_as)):
        found.class_rows = class_rows(table, options)
    # The split comes before the copies, or the one that is kept for them might be left out.
    if options.split:
        given = given_sides(table, options)
        sides = split(table, pictures, options, given, found.class_rows)
        if (torn := (sides == NONE) & chosen).any():
            found.remove_copies("split", np.flatnonzero(torn), pictures.originals(chosen & ~torn, torn, torn))
        if SPLIT in table.schema.names:
            kept_as = free_name(SPLIT, "original_", table.schema.names) if (given == NONE).all() else None
            table.rename(SPLIT, kept_as)
            if kept_as:
                notice(
                    f"{sources.name} is split in another way than --split asks, so samples change sides. The old sides "
                    f"are in the column {kept_as}. To keep them, use their own names and shares in --split."
                )
    if options.drop_duplicates:
        found.remove_copies("drop_duplicates", *pictures.duplicates(chosen))
    if options.drop_near_duplicates:
        found.remove_copies("drop_near_duplicates", *pictures.near_duplicates(chosen))
    if options.split:
        found.sides = {name: (sides == side) & chosen for side, name in enumerate(options.shares)}
        found.outcomes["split"] = " ".join(map(_digest, found.sides.values()))

    _tell_of_other_labels(found)
    found.renumbered = sources.merged or _has_repeated_keys(table, chosen)
    if found.renumbered:
        why = "Keys of different folders may clash" if sources.merged else f"{sources.name} repeats keys"
        notice(f"{why}, so the samples get new ones. The old ones are in the column source_key.")
    return found
