"""Tell a file's format from its content, its name and the flags, and open the reader for it."""

import re
from collections.abc import Callable, Sequence

from img2shards.errors import ListError
from img2shards.lists.files.archives import ZIP_SIGNATURE
from img2shards.lists.files.locate import format_by_name
from img2shards.lists.files.source import ByteSource
from img2shards.lists.files.text import TextFile
from img2shards.lists.readers.columnar import FILE_SIGNATURE, STREAM_SIGNATURE, read_arrow
from img2shards.lists.readers.delimited import read_delimited
from img2shards.lists.readers.json_lists import read_json
from img2shards.lists.readers.reader import ListReader
from img2shards.options.lists import ListOptions

_BINARY = {
    "parquet": (b"PAR1\x15", b"PAR1\x19"),
    "arrow": (FILE_SIGNATURE, STREAM_SIGNATURE),
    "xlsx": (ZIP_SIGNATURE,),  # Any other zip file has been unpacked by now.
}
_FOREIGN = {
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Excel file. Save it as .xlsx or as CSV",
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP": "an image. --url_list takes a list of URLs, or a folder",
    rb"(?i)\s*<(!doctype html|html)": "a web page. Download the list itself, not the page that shows it",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the list itself with git lfs pull",
}
_JSON_START = re.compile(r'\s*(\{\s*"[^"]*"\s*:|\[\s*([{"\]]|null))')


def binary_format(start: bytes) -> str | None:
    return next((name for name, signatures in _BINARY.items() if start.startswith(signatures)), None)


def open_reader(
    source: ByteSource, options: ListOptions, asked: Sequence[str] = (), notify: Callable[[str], None] = lambda _: None
) -> ListReader:
    """`asked` names any columns that the job needs beside those in the options."""
    start, given = source.start(), options.given_format
    for kind in (kind for signature, kind in _FOREIGN.items() if re.match(signature, start, re.DOTALL)):
        raise ListError(f"{source.label} is {kind}.")
    if (binary := binary_format(start)) and given not in (None, binary):
        raise ListError(f"{source.label} is {binary}, not {given}. Drop --input_format, or make it {binary}.")
    format = binary or given or format_by_name(source.label)
    # These imports take time that a text list need not spend.
    if binary == "xlsx":
        from img2shards.lists.readers.spreadsheet import read_spreadsheet

        return read_spreadsheet(source, options)
    if format == "parquet":
        from img2shards.lists.readers.parquet import read_parquet

        return read_parquet(source)
    if format == "arrow":
        return read_arrow(source)
    text = TextFile(source, options.compression, options.encoding, notify)
    is_json = format in ("json", "jsonl") or (not given and format in (None, "txt") and _JSON_START.match(text.head))
    if is_json and text.head.strip():
        return read_json(text, options, format, [*options.named_columns, *asked])
    return read_delimited(text, options, format)
