"""Open a list's files, or its table, and check that they all have the columns that the job needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from img2shards.errors import ListError
from img2shards.lists.columns import ChosenColumns, asked_columns, select, select_alike
from img2shards.lists.files.source import ByteSource, ListFile
from img2shards.lists.history import JobHistory
from img2shards.lists.readers.derived import with_derived_columns
from img2shards.lists.readers.detect import open_reader
from img2shards.lists.readers.reader import ListReader, ReadRequest
from img2shards.lists.readers.tables import identify_table
from img2shards.options.lists import ListOptions
from img2shards.storage import remote
from img2shards.threads import ordered_map, reading_threads

_CHECKED_TEXT_FILES = 12
_CHECKED_JSON_BYTES = 4 << 20


@dataclass(frozen=True)
class OpenedFiles:
    """The files of a list, before its schema is known."""

    files: Sequence[ListFile]
    chosen: ChosenColumns
    readers: Sequence[ListReader]
    """Of the files that were looked into and have rows."""
    rows: int | None
    rules: int
    start: Callable[[int], ListReader]
    """A file's reader for the last pass."""
    look_into: Callable[[int], ListReader] | None = None
    """A file's reader for one more pass before the last. None for a table."""
    sources: Sequence[ByteSource] = ()


def open_table(reader: ListReader, options: ListOptions, hash_column: str | None, history: JobHistory) -> OpenedFiles:
    if reader.rows == 0:
        raise ListError("The table has no rows. Check url_list.")
    reader = with_derived_columns(reader)
    chosen = select(reader, options, hash_column)
    files = [identify_table(reader, chosen.url)]
    return OpenedFiles(files, chosen, [reader], reader.rows, history.rules_for(files), [reader].__getitem__)


def open_files(
    sources: Sequence[ByteSource],
    location: str,
    options: ListOptions,
    hash_column: str | None,
    history: JobHistory,
    notify: Callable[[str], None],
) -> OpenedFiles:
    threads = reading_threads(remote=remote.local_path(location) is None and len(sources) > 1)
    files = list(ordered_map(lambda source: source.identity, sources, threads))
    request = ReadRequest(options, asked_columns(options, hash_column), history.rules_for(files), notify)
    readers: dict[int, ListReader] = {}
    for start, source in enumerate(sources):
        first = readers[start] = open_reader(source, request)
        if first.rows != 0:
            break
    else:
        label = sources[0].label if len(sources) == 1 else remote.redact(location)
        raise ListError(f"{label} has no rows. Check --url_list.")
    if first.bare and options.caption_col not in (None, *first.all_names):
        notify(f"--caption_col is ignored, since {first.label} has nothing but URLs. No captions are saved.")
        options = replace(options, caption_col=None)
    chosen = select(first, options, hash_column)
    resolved = chosen.applied_to(options)

    def reader_of(index: int) -> ListReader:
        return readers.get(index) or open_reader(
            sources[index], replace(request, options=resolved, columns=chosen.names)
        )

    def checked(index: int) -> ListReader:
        if (reader := reader_of(index)).rows != 0:
            select_alike(reader, resolved, chosen)
        return reader

    def look_into(index: int) -> ListReader:
        if not sources[index].rereadable:
            sources[index].make_seekable()
        return reader_of(index)

    def start_reading(index: int) -> ListReader:
        reader = reader_of(index)
        sources[index].start_last_pass()
        return reader

    later = _worth_checking(sources, start, first)
    readers.update(zip(later, ordered_map(checked, later, threads), strict=True))
    filled = [reader for reader in readers.values() if reader.rows != 0]
    rows = _estimate(sources, readers)
    return OpenedFiles(files, chosen, filled, rows, request.rules, start_reading, look_into, sources)


def _worth_checking(sources: Sequence[ByteSource], start: int, first: ListReader) -> list[int]:
    """The later files to look into now: every parquet footer, since the schema needs them, but only some text."""
    later = list(range(start + 1, len(sources)))
    if first.schema is not None:
        return later
    if first.traits[0] == "json":  # Its keys are known only after a whole pass.
        later = [index for index in later if (sources[index].size or 0) < _CHECKED_JSON_BYTES]
    return later[::-1][:: -(-len(later) // _CHECKED_TEXT_FILES) or 1][::-1]


def _estimate(sources: Sequence[ByteSource], readers: Mapping[int, ListReader]) -> int | None:
    counts = [reader.rows for reader in readers.values() if reader.rows is not None]
    if len(counts) < len(readers):
        return None
    if len(readers) == len(sources):
        return sum(counts)
    seen = sum(sources[index].size or 0 for index in readers)
    return sum(counts) * sum(source.size or 0 for source in sources) // seen
