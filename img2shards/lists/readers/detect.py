"""Tell a file's format from its content, its name and the flags, and open the reader for it."""

import re

from img2shards.errors import ListError
from img2shards.lists.files.archives import ZIP_SIGNATURE
from img2shards.lists.files.names import format_by_name
from img2shards.lists.files.source import ByteSource
from img2shards.lists.files.text import TextFile
from img2shards.lists.first_release import FIRST_RULES
from img2shards.lists.readers.arrow import FILE_SIGNATURE, STREAM_SIGNATURE, read_arrow
from img2shards.lists.readers.delimited.table import read_delimited
from img2shards.lists.readers.derived import with_derived_columns
from img2shards.lists.readers.json.document import read_json_document
from img2shards.lists.readers.json.id_maps import is_id_map
from img2shards.lists.readers.json.records import read_json_lines
from img2shards.lists.readers.json.values import DECODER
from img2shards.lists.readers.reader import ListReader, ReadRequest
from img2shards.lists.urls import holds_address, is_address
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


def given_format(options: ListOptions) -> str | None:
    return options.input_format.removesuffix(".gz") if options.input_format else None


def binary_format(source: ByteSource) -> str | None:
    start = source.start()
    return next((name for name, signatures in _BINARY.items() if start.startswith(signatures)), None)


def open_reader(source: ByteSource, request: ReadRequest) -> ListReader:
    return with_derived_columns(_open_by_format(source, request))


def _open_by_format(source: ByteSource, request: ReadRequest) -> ListReader:
    options, start = request.options, source.start()
    for signature, kind in _FOREIGN.items():
        if re.match(signature, start, re.DOTALL):
            raise ListError(f"{source.label} is {kind}.")
    given = given_format(options)
    format = given or format_by_name(source.label)
    binary = binary_format(source)
    if binary and given not in (None, binary):
        raise ListError(f"{source.label} is {binary}, not {given}. Drop --input_format, or make it {binary}.")
    # These imports take time that a text list need not spend.
    if binary == "xlsx":
        from img2shards.lists.readers.spreadsheet import read_spreadsheet

        return read_spreadsheet(source, request)
    if (binary or format) == "arrow":
        return read_arrow(source)
    if (binary or format) == "parquet":
        from img2shards.lists.readers.parquet import read_parquet

        return read_parquet(source)

    text = TextFile(source, options.compression, options.encoding, request.rules, request.notify)
    head = text.head.lstrip()
    looks_like_json = re.match(r'\{\s*"[^"]*"\s*:|\[\s*([{"\]]|null)', head) is not None
    if not head or not (format in ("json", "jsonl") or (given is None and format in (None, "txt") and looks_like_json)):
        return read_delimited(text, options, format)
    if _has_a_record_a_line(head, text.newline, format, request):
        return read_json_lines(text, options.url_col, request.columns)
    return read_json_document(text, options, request.columns)


def _has_a_record_a_line(head: str, newline: str, format: str | None, request: ReadRequest) -> bool:
    """Each of .json and .jsonl is often given to the other, so the content decides where it can."""
    first, _, rest = head.partition(newline)
    if re.match(r"\[\s*\{", head) or first.strip() == "{":
        return False
    try:
        value = DECODER.decode(first)
    except (ValueError, RecursionError):
        return format == "jsonl" or (head.startswith("{") and rest.startswith("{"))
    if rest.strip() or not isinstance(value, dict):
        return bool(rest.strip())
    if format != "jsonl" and request.rules != FIRST_RULES and is_id_map(value, request.columns):
        return False
    if format == "jsonl" and request.rules != FIRST_RULES and any(map(holds_address, value.values())):
        return not all(isinstance(cell, list) for cell in value.values())
    # A lone object is one record, unless it wraps the rows.
    items = [item for cell in value.values() if isinstance(cell, list) for item in cell[:10]]
    cells = [cell for item in items for cell in (item.values() if isinstance(item, dict) else [item])]
    return (format == "jsonl" or any(map(is_address, value.values()))) and not any(map(is_address, cells))
